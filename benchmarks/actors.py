"""A contender as a program that can be killed: stored.py, or mastra/agent.js.

Its argument is its options as JSON. Each line of input is a method and the arguments of some runs, which it
makes at once. It answers with a line of JSON: their texts, errors and calls, and the CPU and wall time.
It also says when it is ready, and when a call with effects begins.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import scenes
from trials import check, fresh

HERE = Path(__file__).resolve().parent


class Actor:
    def __init__(self, library, location="", gadgets=("echo", "wait"), **options):
        url = os.environ["BENCHMARK_URL"]
        options.update(library=library, url=url, location=str(location), gadgets=gadgets)
        is_mastra = library == "mastra"
        program = ["node", HERE / "mastra/agent.js"] if is_mastra else [sys.executable, HERE / "stored.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen([*program, json.dumps(options)], **pipes)
        self.library, self.began = library, []
        self.receive("ready")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=20)
        self.process.kill()

    def send(self, method, runs):
        self.process.stdin.write(json.dumps([method, runs]) + "\n")

    def receive(self, key="texts"):
        for line in self.process.stdout:
            said = json.loads(line) if line.startswith('{"') else {}
            if "began" in said:
                self.began.append(said["began"])
            if key in said:
                return said
        raise SystemExit(f"{self.library} ended early.")

    def start(self, job, runs=1, id=None):
        self.send("run", [(id or os.urandom(8).hex(), fresh(job)) for _ in range(runs)])

    def finish(self, job, runs=1):
        """The figures of what `start` began, once its output has been checked."""
        figures, (text, calls) = self.receive(), scenes.expected(job)
        check(f"ending of {self.library}", figures["errors"], [])
        check(f"text of {self.library}", figures["texts"], [text] * runs)
        check(f"calls of {self.library}", sorted(figures["calls"]), sorted(calls * runs))
        if job.scene == "text" and figures.get("chunks", job.size) < job.size:
            raise AssertionError(f"{job.size} chunks were merged into {figures['chunks']}")
        return figures

    def converse(self, job, runs=1, id=None):
        self.start(job, runs, id)
        return self.finish(job, runs)
