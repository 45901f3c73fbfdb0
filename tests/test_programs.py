"""The three whole programs among the examples, as real processes against a scripted provider."""

import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import genai_prices
import pytest
from support.server import Call, Cut, Drop, ErrorEvent, Gate, HttpError, Server, Tokens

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


def invoice(number):
    return {"number": f"INV-{number}", "seller": "Café Zoë", "due": "2027-01-31", "total": number + 0.5}


def write_invoices(folder, count):
    for number in range(count):
        text = f"Invoice INV-{number} from Café Zoë.\r\nPay {number}.50 by 31 January 2027.\r\n"
        (folder / f"{number}.txt").write_bytes(text.encode(["utf-8", "utf-8-sig", "utf-16"][number % 3]))


def test_the_extractor_keeps_every_good_record_through_faults(tmp_path):
    write_invoices(tmp_path, 198)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "binary.txt").write_bytes(bytes(range(256)))
    attempts, asked = Counter(), Gate()
    busy = HttpError(429, headers={"retry-after": "0.01"})

    def provider(request):
        number = int(re.search(r"INV-(\d+) from Café Zoë", request.text)[1])
        attempts[number] += 1
        if len(attempts) == 10:
            asked.open()  # No answer ends until ten documents are in progress.
        good, bad = json.dumps(invoice(number)), json.dumps({**invoice(number), "total": -1})
        always = {50: bad, 51: busy, 52: HttpError(400)}
        once = {1: busy, 2: [good[:30], Cut()], 3: [good[:30], Drop()], 4: [good[:9], ErrorEvent()], 5: bad}
        if number in always:
            return always[number]
        if attempts[number] == 1 and number % 10 in once:
            return once[number % 10]
        return [good, asked, Tokens(input=1000, output=100)]

    with Server(provider) as server:
        done = run_program("extractor.py", tmp_path, "--per-minute=60000", "--at-once=50", server=server)
    records = sorted(map(json.loads, done.stdout.splitlines()), key=lambda record: record["total"])
    assert records == [{"file": f"{n}.txt", **invoice(n)} for n in range(198) if n not in (50, 51, 52)]
    assert [attempts[n] for n in (10, 11, 12, 13, 14, 15, 50, 51, 52)] == [1, 2, 2, 2, 2, 2, 3, 6, 1]

    model = server.requests[0].body["model"]
    *progress, summary = done.stderr.splitlines()
    assert [line.partition(",")[0] for line in progress] == [f"[{n}/200" for n in range(1, 201)]
    assert sorted(re.findall(r"'(\w+).txt' failed", done.stderr)) == ["50", "51", "52", "binary", "empty"]
    dollars = re.fullmatch(r"195 extracted, 5 failed, \$(\S+) and 2 of unknown cost", summary)[1]
    answered = genai_prices.calc_price(genai_prices.Usage(input_tokens=1000, output_tokens=100), model)
    assert float(dollars) == pytest.approx(195 * float(answered.total_price), rel=0.01)
    assert done.returncode == 1


@pytest.mark.real
def test_the_extractor_stops_at_a_wrong_key_and_its_rate_limit_holds_the_rest(tmp_path):
    write_invoices(tmp_path, 30)
    with Server(lambda request: HttpError(401)) as server:
        done = run_program("extractor.py", tmp_path, "--per-minute=1", server=server)
    assert (done.returncode, done.stdout, len(server.requests)) == (1, "", 1)
    assert re.fullmatch(r"Error: .*Scripted 401.*\n", done.stderr)


class Shop:
    """The support agent's server. Its socket outlives each process, so a request waits for the next start."""

    def __init__(self, folder, listener):
        self.folder, self.listener = folder, listener

    @contextmanager
    def running(self, server):
        descriptor = self.listener.fileno()
        command = ["-m", "uvicorn", "--app-dir", EXAMPLES, "--fd", str(descriptor), "support_agent:app"]
        env = {**os.environ, **server.env, "STAFF_TOKEN": "staff"}
        with subprocess.Popen(
            [sys.executable, *command], cwd=self.folder, env=env, pass_fds=[descriptor]
        ) as process:
            try:
                yield
            finally:
                process.kill()

    def send(self, path, body=None, token="staff"):
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}{path}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"authorization": f"Bearer {token}"})
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    def refunds(self):
        with closing(sqlite3.connect(self.folder / "support.sqlite")) as database:
            return database.execute("SELECT * FROM refunds").fetchall()


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Shop(tmp_path, listener)


def test_a_refund_waits_for_staff_through_a_restart_and_is_made_once(shop):
    with Server([Call("refund", {"order": 7}), "It is on its way."]) as server:
        with shop.running(server):
            assert shop.send("/tickets", {"message": 7}, token="") == 400
            ticket = shop.send("/tickets", {"message": "Refund order 7."}, token="")
        path, yes = f"/approvals/{ticket['ticket']}", dict.fromkeys(ticket["waiting"], True)
        assert list(ticket["waiting"].values()) == [{"order": 7}]

        with shop.running(server), ThreadPoolExecutor() as pool:
            assert shop.send("/approvals") == [ticket]
            assert shop.send(path, yes, token="customer") == 401
            assert shop.send(path, {"unknown": True}) == 400
            assert shop.refunds() == []
            clicks = list(pool.map(lambda _: shop.send(path, yes), range(3)))
            assert clicks.count(400) == 2
            assert shop.send(f"/tickets/{ticket['ticket']}", token="")["reply"] == "It is on its way."
            assert shop.send("/approvals") == []
    assert shop.refunds() == [(7, 250)]
    assert [request.results for request in server.requests] == [[], ["Refunded $250."]]


@pytest.mark.real
def test_a_refund_is_kept_when_the_model_then_fails(shop):
    script = [Call("refund", {"order": 8}), HttpError(400), "It was paid."]
    with Server(script) as server, shop.running(server):
        ticket = shop.send("/tickets", {"message": "Refund order 8."})
        path = f"/approvals/{ticket['ticket']}"
        assert shop.send(path, dict.fromkeys(ticket["waiting"], True)) == 502
        assert shop.send("/approvals") == []
        assert shop.send(path, {})["reply"] == "It was paid."
    assert server.requests[2].results == ["Refunded $40."]


@pytest.mark.real
def test_a_crash_just_after_the_refund_does_not_pay_twice(shop):
    replying = Gate()
    with Server([Call("refund", {"order": 7}), replying, "It was paid."]) as server:
        with ThreadPoolExecutor() as pool, shop.running(server):
            ticket = shop.send("/tickets", {"message": "Refund order 7."})
            path, yes = f"/approvals/{ticket['ticket']}", dict.fromkeys(ticket["waiting"], True)
            lost = pool.submit(shop.send, path, yes)
            replying.reached.wait()
        assert isinstance(lost.exception(), OSError)
        assert shop.refunds() == [(7, 250)]

        with shop.running(server):
            assert shop.send(path, yes)["reply"] == "It was paid."
    assert shop.refunds() == [(7, 250)]
    assert server.requests[2].results == ["That order has already been refunded."]
