"""One program on an installed wheel, run by itself, through the web endpoint and on Temporal.

Its script calls a typed sub-agent while it is being written, and is steered. It pauses for two approvals,
each answered in another process. Then the model fails, and one on another wire writes the checked answer.
"""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest
from integrations import browser
from integrations.durable.conftest import address  # noqa: F401
from support.rules import strict
from support.server import Arguments, Call, Gate, HttpError, Server, Thinking

pytestmark = [pytest.mark.real, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[1]
PROMPT, STEERING = "Settle my returns.", "Write to me in French."
LETTER = {"text": "Voici, ito.", "dollars": 40}
REFUNDS = [{"order": 1, "dollars": 10}, {"order": 3, "dollars": 30}]
# Ten tokens for each reply: six of the sub-agent, one of the first model and two of the fall-back.
COST = (6 * 1 + 100 + 2 * 10_000) * 10 / 1e6
FIRST_HALF = """\
orders = await returned_orders()
verdicts = await asyncio.gather(*[inspect(task=f"Judge order {n}.") for n in orders])
"""
SECOND_HALF = """\
total = 0
for n, verdict in zip(orders, verdicts):
    if verdict["refundable"]:
        await refund(order=n, dollars=verdict["dollars"])
        total += verdict["dollars"]
total
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("installed"), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    wanted = f"midstream[scripts,ag-ui,temporal] @ {next(folder.glob('*.whl')).as_uri()}"
    subprocess.run([*uv, "venv", "--python", sys.executable, folder / "env"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder / "env", wanted, "uvicorn"], check=True)
    return folder / "env" / "bin" / "python"


class Scene(ExitStack):
    def __init__(self, python, folder):
        super().__init__()
        self.python, self.folder, self.half_way = python, folder, Gate()
        self.server = self.enter_context(Server(strict(self.reply)))
        shutil.copy(ROOT / "tests" / "support" / "returns_desk.py", folder)
        (folder / "log").touch()

    def reply(self, request):
        if request.wire == "gemini":
            order = int(re.search(r"Judge order (\d)", request.text)[1])
            if not request.results:
                return Call("open_parcel", {"order": order})
            return json.dumps({"refundable": request.results == ["unused"], "dollars": 10 * order})
        if request.wire == "responses":
            return json.dumps(LETTER if "Name the customer" in request.text else {**LETTER, "text": "Voici."})
        if request.results:
            return HttpError(529, headers={"retry-after": "0.01"})
        opening, rest = json.dumps({"code": FIRST_HALF})[:-2], json.dumps(SECOND_HALF)[1:] + "}"
        return [Thinking("A script will do."), Call("RunScript", opening), self.half_way, Arguments(rest)]

    def start(self, *words, **options):
        env = {**os.environ, **self.server.env, "PYTHONPATH": ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen([self.python, *words], cwd=self.folder, env=env, **pipes, **options)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def desk(self, *words):
        return self.start("returns_desk.py", *words)

    def log(self):
        return (self.folder / "log").read_text(encoding="utf-8").splitlines()

    async def script_has_begun(self):
        """The sub-agents are at work, and the model has written only half of the script."""
        async with asyncio.timeout(120):
            while len(self.log()) < 4:
                await asyncio.sleep(0.01)

    def check(self):
        assert sorted(self.log()) == ["list ito", "open 1", "open 2", "open 3", "refund 1 10", "refund 3 30"]
        first, repaired = (request for request in self.server.requests if request.wire == "responses")
        assert first.results == repaired.results == ["40"]
        assert [repaired.text.count(words) for words in ("You serve ito.", PROMPT, STEERING)] == [1, 1, 1]
        assert first.turns[-1]["role"] == "user"


@pytest.fixture
def scene(python, tmp_path):
    with Scene(python, tmp_path) as scene:
        yield scene


def said(process):
    return json.loads(process.stdout.readline())


async def test_by_itself(scene):
    process = scene.desk("ask", PROMPT)
    await scene.script_has_begun()
    print(STEERING, file=process.stdin, flush=True)
    assert said(process) == {"sent": True}
    scene.half_way.open()
    reports = [said(process)]
    for refund in REFUNDS:
        assert process.wait() == 0
        ((id, parameters),) = reports[-1]["waiting"].items()
        assert (reports[-1]["stop_reason"], parameters) == ("paused", refund)
        reports.append(said(process := scene.desk("approve", id)))

    assert (process.wait(), reports[-1]["stop_reason"], reports[-1]["letter"]) == (0, "done", LETTER)
    assert reports[-1]["cost"] == pytest.approx(COST)
    scene.check()


async def test_through_the_web_endpoint(scene):
    listener = scene.enter_context(socket.create_server(("127.0.0.1", 0)))
    url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()

    def serve():
        return scene.start(
            "-m", "uvicorn", "--fd", str(descriptor), "returns_desk:app", pass_fds=[descriptor]
        )

    process, messages = serve(), [browser.message("m1", PROMPT)]
    posting = asyncio.create_task(browser.post(url, *messages))
    await scene.script_has_begun()
    assert await browser.steer(url, browser.message("m2", STEERING)) == 202
    scene.half_way.open()
    events = await posting
    for refund in REFUNDS:
        (interrupt,) = browser.interrupts(events)
        assert interrupt["metadata"]["parameters"] == refund
        process.kill()
        process.wait()
        process, messages = serve(), browser.held(events, *messages)
        events = await browser.post(url, *messages, resume=[browser.resolved(interrupt, approved=True)])

    assert (events[-1]["type"], events[-1]["result"]) == ("RUN_FINISHED", LETTER)
    messages = browser.held(events, *messages)
    assert [each["content"] for each in messages if each["role"] == "user"] == [PROMPT, STEERING]
    assert json.loads(messages[-1]["content"]) == LETTER
    scene.check()


async def test_on_temporal(scene, address):  # noqa: F811
    queue = str(uuid4())

    def desk(command, *words):
        return scene.desk(command, address, queue, *words)

    worker = desk("worker")
    assert desk("start", PROMPT).wait() == 0
    follower = desk("follow")
    await scene.script_has_begun()
    assert desk("send", STEERING).wait() == 0
    scene.half_way.open()
    for refund in REFUNDS:
        ((id, parameters),) = said(follower)["waiting"].items()
        assert parameters == refund
        worker.kill()
        assert desk("allow", id).wait() == 0
        worker = desk("worker")

    assert said(follower) == {
        "stop_reason": "done",
        "letter": LETTER,
        "cost": pytest.approx(COST),
        "waiting": {},
    }
    scene.check()
