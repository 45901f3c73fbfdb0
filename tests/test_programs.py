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


def extract(folder, server, per_minute):
    models = ["--model", MODELS["anthropic"], "--fallback", MODELS["responses"]]
    return run_program("extractor.py", folder, *models, f"--per-minute={per_minute}", server=server)


def test_the_extractor_keeps_every_good_record_through_faults_and_an_outage(tmp_path):
    write_invoices(tmp_path, 30)
    (tmp_path / "empty.pdf").touch()
    (tmp_path / "word.pdf").write_bytes(b"PK")
    attempts, answers, asked = Counter(), Counter(), Gate()
    busy = HttpError(503, headers={"retry-after": "0.01"})

    def provider(request):
        number = int(base64.b64decode(re.search(r"JVBER\S+", request.text)[0]).partition(b"INV-")[2])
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
        done = extract(tmp_path, server, per_minute=60_000)
    records = {int(record.pop("file")[:-4]): record for record in map(json.loads, done.stdout.splitlines())}
    assert records == {n: invoice(n) for n in range(30) if n not in (20, 21, 22)}
    assert [attempts[n] for n in (10, 11, 12, 13, 14, 15, 16, 20, 21, 22)] == [1, 2, 2, 2, 2, 2, 5, 3, 8, 1]
    assert any("The amounts come to 3.30" in request.text for request in server.requests)

    failures = dict(re.findall(r"'(\w+).\w+' failed: (.*)", done.stderr))
    assert (failures.keys(), done.returncode) == ({"20", "21", "22", "empty", "word"}, 1)
    assert "not a PDF" in failures["word"]
    dollars = re.search(r"27 of 32 extracted, for at least \$(\S+)\n\Z", done.stderr)[1]
    usage = genai_prices.Usage(input_tokens=10_000, output_tokens=1_000)
    price = sum(count * genai_prices.calc_price(usage, model).total_price for model, count in answers.items())
    assert (sorted(answers.values()), float(dollars)) == ([3, 24], pytest.approx(float(price), rel=0.01))


@pytest.mark.real
def test_the_extractor_stops_once_both_keys_are_refused(tmp_path):
    write_invoices(tmp_path, 100)
    with Server(lambda request: HttpError(401)) as server:
        done = extract(tmp_path, server, per_minute=6_000)
    assert (done.returncode, done.stdout, len(server.requests) < 100) == (1, "", True)
    assert re.fullmatch(r"Error: .*Scripted 401.*", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr


class Site:
    """An example's server. Its socket outlives each process, so a request waits for the next start."""

    def __init__(self, folder, listener, app):
        self.folder, self.listener, self.app = folder, listener, app

    @contextmanager
    def running(self, server):
        descriptor = self.listener.fileno()
        command = ["-m", "uvicorn", "--app-dir", EXAMPLES, "--fd", str(descriptor), self.app]
        env = {**os.environ, **server.env, "STAFF_TOKEN": "staff"}
        with subprocess.Popen(
            [sys.executable, *command], cwd=self.folder, env=env, pass_fds=[descriptor]
        ) as process:
            try:
                yield
            finally:
                process.kill()

    def open(self, path, body=None, token="staff"):
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}{path}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"authorization": f"Bearer {token}"})
        return urllib.request.urlopen(request, timeout=30)

    def send(self, path, body=None, token="staff"):
        try:
            with self.open(path, body, token) as response:
                return json.load(response) if response.status == 200 else response.status
        except urllib.error.HTTPError as error:
            with error:
                return error.code


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def chat(tmp_path, listener):
    return Site(tmp_path, listener, "chat_backend:app")


def lines(response):
    with response:
        return [tuple(json.loads(line).values()) for line in response]


def test_a_chat_is_steered_and_goes_on_after_a_restart(chat):
    gate = Gate()
    with Server([["Good day.", gate], "Bonjour.", ["De", Drop()], "De rien."]) as server:
        with chat.running(server):
            assert [chat.send("/chats/a", body) for body in ([], {"message": " "})] == [400, 400]
            reply = chat.open("/chats/a", {"message": "Hello."})
            gate.reached.wait()
            assert chat.send("/chats/a", {"message": "In French."}) == 202
            gate.open()
            assert lines(reply)[1:] == [("user_message", "In French."), ("text", "Bonjour."), ("end", "done")]
        with chat.running(server):
            assert ("withdraw", 2) in lines(chat.open("/chats/a", {"message": "Merci."}))
            said = [message["text"] for message in chat.send("/chats/a")]
            assert chat.send("/chats/b") == []
    assert said == ["Hello.", "Good day.", "In French.", "Bonjour.", "Merci.", "De rien."]
    assert all(text in server.requests[3].text for text in said[:-1])


@pytest.mark.real
def test_a_chat_loses_no_message_when_its_client_leaves_or_its_model_fails(chat):
    with Server([["Well", Gate()], HttpError(400)]) as server, chat.running(server):
        with chat.open("/chats/a", {"message": "One."}) as reply:
            reply.readline()
            assert chat.send("/chats/a", {"message": "Two."}) == 202
        server.disconnected.wait()
        assert lines(chat.open("/chats/a", {"message": "Three."})) == [("end", "error")]
        assert [message["text"] for message in chat.send("/chats/a")] == ["One.", "Well", "Two.", "Three."]
