"""Run the benchmarks, and write their figures into docs/benchmarks.md. Use it through scripts/benchmark."""

import argparse
import os
import resource
import subprocess
import sys
import time
import traceback

import measuring
import report
from sections import SECTIONS

TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def run_section(name):
    """Whether it ran. A failure takes the place of the old figures, and the other sections go on."""
    started, ran = time.monotonic(), True
    try:
        text = "\n\n".join(SECTIONS[name]())
    except Exception:
        traceback.print_exc()
        text, ran = report.not_measured(f"`scripts/benchmark {name}` failed"), False
    print(f"## {name} ({time.monotonic() - started:.0f} s)\n\n{text}\n", flush=True)
    if not measuring.tiny:
        report.publish(name, text)
        report.publish("summary", report.summary())
    return ran


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all unless given")
    parser.add_argument("--tiny", action="store_true", help="a smoke run, with no peers, that writes nothing")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    measuring.tiny = options.tiny
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    command = [sys.executable, measuring.HERE / "server.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        os.environ.update(TELEMETRY_OFF, BENCHMARK_URL=server.stdout.readline().strip(), no_proxy="127.0.0.1")
        failed = [name for name in options.sections or SECTIONS if not run_section(name)]
    if not options.tiny:
        print(report.summary())
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
