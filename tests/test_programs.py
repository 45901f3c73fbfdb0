"""The whole programs among the examples, as real processes against a scripted provider."""

import base64
import json
import os
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import genai_prices
import pytest
from support.server import MODELS, Call, Cut, Drop, ErrorEvent, Gate, HttpError, Server, Tokens

from midstream import Store

CHAT = "7d1c1f0e-5a0b-4c57-9a52-3f6f0d8b2e11"
EXAMPLES = Path(__file__).parents[1] / "examples"
PYTHON = [sys.executable, "-W", "error"]


def run_program(name, *arguments, server, typed=""):
    return subprocess.run(
        [*PYTHON, EXAMPLES / name, *arguments],
        env={**os.environ, **server.env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "no_proxy": "127.0.0.1"},
        input=typed,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "stats.py").write_text("def mean(values):\n    return sum(values) // 2\n")
    (tmp_path / "test_stats.py").write_text(
        "from stats import mean\n\n\ndef test_mean():\n    assert mean([1, 2, 6]) == 3\n"
    )
    return tmp_path


def edit(search, replace):
    return Call("EditFile", {"file_path": "stats.py", "search": search, "replace": replace})


def test_the_coding_agent_mends_a_test_and_each_diff_follows_the_edit_before(repository):
    script = [
        Call("ReadFile", {"file_path": "stats.py"}),
        [
            edit("// 2", "/ 2"),
            edit("sum(values) / 2", "sum(values) / len(values)"),
            Call("RunCommand", {"argv": [sys.executable, "-B", "-m", "pytest", "-q"]}),
        ],
        "Mended.",
    ]
    with Server(script) as server:
        done = run_program("coding_agent.py", repository, server=server, typed="y\ny\ny\n")
    assert (done.returncode, done.stderr) == (0, "")
    assert "assert 4 == 3" in server.requests[0].text
    assert "-    return sum(values) // 2\n+    return sum(values) / 2\n" in done.stdout
    assert "-    return sum(values) / 2\n+    return sum(values) / len(values)\n" in done.stdout
    assert "1 passed" in server.requests[2].results[-1]


@pytest.mark.real
def test_the_coding_agent_changes_nothing_that_is_refused(repository):
    before = (repository / "stats.py").read_text()
    script = [
        edit("no such line", "x"),
        edit("sum(values) // 2", "3  # \x1b[2K"),
        Call("WriteFile", {"file_path": "test_stats.py", "content": ""}),
        "All is well.",
    ]
    with Server(script) as server:
        done = run_program("coding_agent.py", repository, server=server, typed="No constants.\nn\n")
    assert (done.returncode, done.stderr) == (1, "")
    assert (repository / "stats.py").read_text() == before
    assert "+    return 3  # \\x1b[2K" in done.stdout
    assert "The search was not found" in server.requests[1].text
    assert "No constants." in server.requests[2].text
    assert "1 failed" in done.stdout


@pytest.mark.real
def test_the_coding_agent_gives_up_on_a_model_whose_edits_never_fit(repository):
    with Server(lambda request: edit("no such line", "x")) as server:
        done = run_program("coding_agent.py", repository, server=server)
    assert (done.returncode, done.stderr, len(server.requests)) == (1, "", 31)


def invoice(number, total="3.30"):
    facts = {"number": f"INV-{number}", "seller": "Café Zoë", "due": "2027-01-31"}
    return {**facts, "amounts": ["1.10", "2.20"], "total": total}


def write_invoices(folder, count):
    for number in range(count):
        (folder / f"{number}.{'PDF' if number % 2 else 'pdf'}").write_bytes(b"%%PDF-1.4 INV-%d" % number)


def number_in(request):
    return int(base64.b64decode(re.search(r"JVBER\S+", request.text)[0]).partition(b"INV-")[2])


def extractor(folder, *options, per_minute=60_000):
    models = ["--model", MODELS["anthropic"], "--fallback", MODELS["responses"]]
    return "extractor.py", folder, *models, f"--per-minute={per_minute}", *options


def dollars_of(done):
    return float(re.search(r"extracted, for \$(\S+)\n\Z", done.stderr)[1])


def test_the_extractor_keeps_every_good_record_through_faults_and_an_outage(tmp_path):
    write_invoices(tmp_path, 30)
    (tmp_path / "empty.pdf").touch()
    (tmp_path / "word.pdf").write_bytes(b"PK")
    attempts, answers, asked = Counter(), Counter(), Gate()
    busy = HttpError(503, headers={"retry-after": "0.01"})

    def provider(request):
        if "JVBER" not in request.text:  # a refused request is tried again without its PDF
            return HttpError(400)
        number = number_in(request)
        attempts[number] += 1
        if len(attempts) == 10:
            asked.open()  # No answer ends until ten documents are in progress.
        good, bad = json.dumps(invoice(number)), json.dumps(invoice(number, total="33"))
        always = {20: bad, 21: busy, 22: HttpError(400)}
        once = {1: busy, 2: [good[:30], Cut()], 3: [good[:30], Drop()], 4: [good[:9], ErrorEvent()], 5: bad}
        if number in always:
            return always[number]
        if number % 10 == 6 and request.wire == "anthropic":
            return busy
        if attempts[number] == 1 and number % 10 in once:
            return once[number % 10]
        answers[request.body["model"]] += 1
        return [good, asked, Tokens(input=10_000, output=1_000)]

    with Server(provider) as server:
        done = run_program(*extractor(tmp_path), server=server)
    records = {int(record.pop("file")[:-4]): record for record in map(json.loads, done.stdout.splitlines())}
    assert records == {n: invoice(n) for n in range(30) if n not in (20, 21, 22)}
    assert [attempts[n] for n in (10, 11, 12, 13, 14, 15, 16, 20, 21, 22)] == [1, 2, 2, 2, 2, 2, 5, 3, 8, 1]
    assert any("The amounts come to 3.30" in request.text for request in server.requests)

    failures = dict(re.findall(r"'(\w+).\w+' failed: (.*)", done.stderr))
    assert (failures.keys(), done.returncode) == ({"20", "21", "22", "empty", "word"}, 1)
    assert "not a PDF" in failures["word"]
    assert "27 of 32 extracted" in done.stderr
    usage = genai_prices.Usage(input_tokens=10_000, output_tokens=1_000)
    price = sum(count * genai_prices.calc_price(usage, model).total_price for model, count in answers.items())
    assert (sorted(answers.values()), dollars_of(done)) == ([3, 24], pytest.approx(float(price), rel=0.01))


@pytest.mark.real
def test_the_extractor_resumes_after_a_kill_and_keeps_to_one_budget(tmp_path):
    write_invoices(tmp_path, 40)
    killed = False

    def provider(request):
        answer = json.dumps(invoice(number := number_in(request)))
        return [answer, Tokens(input=100_000, output=0)] if killed or number < 3 else [answer[:20], Gate()]

    with Server(provider) as server:
        name, *arguments = extractor(tmp_path, "--dollars=100")
        env = {**os.environ, **server.env, "no_proxy": "127.0.0.1"}
        with subprocess.Popen(
            [*PYTHON, EXAMPLES / name, *arguments], env=env, stdout=subprocess.PIPE
        ) as first:
            try:
                kept = {json.loads(first.stdout.readline())["number"] for _ in range(3)}
            finally:
                first.kill()
        killed = True
        short = run_program(*extractor(tmp_path, "--dollars=0.95"), server=server)  # each costs 0.10
        whole = run_program(*extractor(tmp_path), server=server)
        asked = [number_in(request) for request in server.requests]
        again = run_program(*extractor(tmp_path), server=server)

    assert (kept, [asked.count(number) for number in range(3)]) == ({"INV-0", "INV-1", "INV-2"}, [1, 1, 1])
    assert (short.returncode, len(short.stdout.splitlines()), dollars_of(short)) == (1, 10, 1.0)
    for done in (whole, again):
        assert sorted(json.loads(line)["number"] for line in done.stdout.splitlines()) == sorted(
            f"INV-{number}" for number in range(40)
        )
        assert (done.returncode, dollars_of(done)) == (0, 4.0)
    assert len(server.requests) == len(asked)


@pytest.mark.real
def test_the_extractor_stops_once_both_keys_are_refused(tmp_path):
    write_invoices(tmp_path, 100)
    with Server(lambda request: HttpError(401)) as server:
        done = run_program(*extractor(tmp_path, per_minute=6_000), server=server)
    assert (done.returncode, done.stdout, len(server.requests) < 100) == (1, "", True)
    assert re.fullmatch(r"Error: .*Scripted 401.*", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr


class Worker:
    """A process of the chat server. Its socket outlives it, so a request waits for the next start."""

    def __init__(self, folder, listener):
        self.folder, self.listener = folder, listener

    @contextmanager
    def running(self, server):
        descriptor = self.listener.fileno()
        command = ["-m", "uvicorn", "--app-dir", EXAMPLES, "--fd", str(descriptor), "chat_backend:app"]
        with subprocess.Popen(
            [sys.executable, *command],
            cwd=self.folder,
            env={**os.environ, **server.env},
            pass_fds=[descriptor],
        ) as process:
            self.kill = process.kill
            try:
                yield
            finally:
                process.kill()

    def open(self, body=None):
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/chats/{CHAT}"
        return urllib.request.urlopen(url, None if body is None else json.dumps(body).encode(), timeout=30)

    def status_of(self, body):
        try:
            with self.open(body) as response:
                return response.status
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    def said(self):
        with self.open() as response:
            return [message["text"] for message in json.load(response)]


@pytest.fixture
def workers(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        yield Worker(tmp_path, one), Worker(tmp_path, other)


def lines(response):
    with response:
        return [tuple(json.loads(line).values()) for line in response]


def test_a_chat_is_steered_from_another_worker_and_goes_on_there_after_a_kill(workers):
    (one, other), gate, never = workers, Gate(), Gate()
    script = [["Good day.", gate], "Bonjour.", never, ["De", Drop()], "De rien."]
    with Server(script) as server, other.running(server):
        with one.running(server):
            assert [one.status_of(body) for body in ([], {"message": " "}, {"message": None})] == [400] * 3
            assert other.said() == []
            reply = one.open({"message": "Hello."})
            gate.reached.wait()
            assert other.status_of({"message": "In French."}) == 202
            gate.open()
            assert lines(reply)[1:] == [("user_message", "In French."), ("text", "Bonjour."), ("end", "done")]
            with one.open({"message": "Merci."}):
                never.reached.wait()
                one.kill()
        assert ("withdraw", 2) in lines(other.open({"message": "Allô ?"}))
        said = other.said()
    assert said == ["Hello.", "Good day.", "In French.", "Bonjour.", "Merci.", "Allô ?", "De rien."]
    assert all(text in server.requests[4].text for text in said[:-1])


@pytest.mark.real
def test_a_chat_loses_no_message_when_its_client_leaves_or_its_model_fails(workers, tmp_path):
    worker, _ = workers
    with Server([["Well", Gate()], HttpError(400)]) as server, worker.running(server):
        with worker.open({"message": "One."}) as reply:
            reply.readline()
            assert worker.status_of({"message": "Two."}) == 202
        with Store(tmp_path / "chats.db") as store:
            assert list(store.conversation(CHAT).follow())[-1][1].result.stop_reason == "cancelled"
        assert lines(worker.open({"message": "Three."})) == [("end", "error")]
        assert worker.said() == ["One.", "Well", "Two.", "Three."]
