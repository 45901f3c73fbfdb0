"""Streams that break and requests that fail, through the public API."""

import asyncio
import itertools
import logging
import time

import pytest
from models.scenes import FAULTS, PROTOCOLS, SETUPS, agent_on, call, side_by_side
from support.runs import shown_text
from support.server import WIRES, Cut, Drop, Finish, Gate, HttpError, Server, Thinking

import midstream
from midstream import History

PLACES = ("text", "inside a call", "after a call")
CELLS = list(itertools.product(WIRES, PROTOCOLS, FAULTS, PLACES))
SOON = {"retry-after-ms": "1"}


class Bank:
    def __init__(self):
        self.paid = []
        self.started = Gate()

    async def pay(self, amount: int) -> str:
        """Pays."""
        self.paid.append(amount)
        self.started.open()
        return f"receipt-{amount}"


async def break_once(wire, protocol, fault, place):
    """The model pays until it is shown a receipt, so a result that is lost means a second payment."""
    bank = Bank()
    half, rest = call(protocol, "pay", amount=125)
    before = {"text": [], "inside a call": [half], "after a call": [half, rest, bank.started]}[place]

    def model(request):
        if "receipt-125" in request.text:
            return "Paid."
        ending = [half, rest] if request.number else [*before, FAULTS[fault]]
        return [Thinking("Hm."), "Paying ", "now.\n", *ending]

    with Server(model) as server:
        # On a busy machine a sound stream can look idle too, so only a stall has a clock, and a slow one.
        patience = 6 if fault == "stall" else None
        run = agent_on(server, wire, protocol, bank.pay, idle_timeout=patience).run("Pay.")
        return [event async for event in run], run.result, bank.paid, server.requests


@pytest.fixture(scope="module")
def matrix():
    return side_by_side(break_once, CELLS)


@pytest.mark.parametrize(("wire", "protocol", "fault", "place"), CELLS)
def test_a_broken_stream_ends_with_the_answer_and_one_run_of_the_call(matrix, wire, protocol, fault, place):
    events, result, paid, requests = matrix(wire, protocol, fault, place)
    assert (result.stop_reason, result.text, paid) == ("done", "Paid.", [125])
    assert [(one.status, one.result) for one in result.gadget_results] == [("ok", "receipt-125")]
    (retry,) = [event for event in events if event.type == "retry"]
    assert type(retry.error) is (
        midstream.OverloadedError if fault == "error" else midstream.StreamInterrupted
    )
    assert shown_text(events) == "Paying now.\nPaid."
    assert requests[-1].text.count("Paying now.") == 1
    if place == "after a call":
        assert len(requests) == 2
    else:
        assert (len(requests), requests[1].raw) == (3, requests[0].raw)


@pytest.mark.parametrize(("wire", "protocol"), SETUPS)
async def test_a_call_starts_while_the_reply_is_still_open(wire, protocol):
    bank = Bank()
    with Server([[*call(protocol, "pay", amount=125), bank.started, "Still here."], "Paid."]) as server:
        result = await asyncio.wait_for(agent_on(server, wire, protocol, bank.pay).run("Pay."), 10)
    assert (result.text, bank.paid) == ("Paid.", [125])


@pytest.mark.parametrize(("wire", "protocol"), SETUPS)
async def test_a_call_that_the_token_limit_cuts_is_not_run(wire, protocol):
    bank = Bank()
    with Server([[call(protocol, "pay", amount=125)[0], Finish("length")]]) as server:
        result = await agent_on(server, wire, protocol, bank.pay).run("Pay.")
    assert (result.stop_reason, bank.paid, len(server.requests)) == ("length", [], 1)


@pytest.mark.parametrize(("wire", "protocol"), SETUPS)
async def test_when_retries_run_out_the_finished_work_can_be_continued(wire, protocol):
    bank = Bank()
    first = [*call(protocol, "pay", amount=125), bank.started, call(protocol, "pay", amount=999)[0], Drop()]
    with Server([first, HttpError(503, headers=SOON), HttpError(503, headers=SOON), "Paid."]) as server:
        agent = agent_on(server, wire, protocol, bank.pay, max_retries=0)
        with pytest.raises(midstream.StreamInterrupted) as broken:
            await agent.run("Pay.")
        so_far = broken.value.result
        assert (so_far.stop_reason, [one.result for one in so_far.gadget_results]) == (
            "error",
            ["receipt-125"],
        )
        agent = agent_on(server, wire, protocol, bank.pay, max_retries=1)
        with pytest.raises(midstream.OverloadedError, match="Scripted 503") as overloaded:
            await agent.run(history=History.from_json(so_far.history.to_json()))
        assert (overloaded.value.status, overloaded.value.request_id) == (503, "req_2")
        result = await agent.run(history=overloaded.value.result.history)
    assert (result.text, bank.paid) == ("Paid.", [125])
    assert server.requests[3].text.count("receipt-125") == 1
    assert "99" not in str(server.requests[3].turns)


async def test_streams_that_break_after_calls_count_against_the_retries():
    bank = Bank()
    with (
        Server(lambda request: [*call("native", "pay", amount=100 + request.number), Cut()]) as server,
        pytest.raises(midstream.StreamInterrupted),
    ):
        await agent_on(server, "chat", "native", bank.pay, max_retries=1).run("Pay.")
    assert bank.paid == [100, 101]


RETRY_INFO = {"error": {"code": 429, "message": "Slow down.", "details": [{"retryDelay": "0.2s"}]}}


@pytest.mark.parametrize(
    ("wire", "refusal"),
    [
        ("chat", HttpError(429, headers={"retry-after-ms": "200"})),
        ("anthropic", HttpError(529, headers={"retry-after": "0.2"})),
        ("gemini", HttpError(429, RETRY_INFO)),
    ],
)
async def test_the_providers_delay_is_obeyed_and_logged(wire, refusal, caplog):
    caplog.set_level(logging.INFO, "midstream")
    asked = []

    def model(request):
        asked.append(time.monotonic())
        return "Hi" if request.number else refusal

    with Server(model) as server:
        (retry,) = [event async for event in agent_on(server, wire).run("Hello") if event.type == "retry"]
    assert (retry.attempt, retry.error.retry_after) == (1, pytest.approx(0.2))
    assert asked[1] - asked[0] >= 0.2
    assert 0.2 <= retry.delay < 0.5
    assert f"HTTP {refusal.status}" in caplog.text


async def test_backoff_is_jittered():
    async def first_delay(agent):
        async with agent.run("Hello") as run:
            return await anext(event.delay async for event in run if event.type == "retry")

    with Server(lambda request: HttpError(500)) as server:
        delays = [await first_delay(agent_on(server, "chat")) for _ in range(3)]
    assert len(set(delays)) == 3


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    ("refusal", "kind"),
    [
        (HttpError(429, {"error": {"type": "insufficient_quota"}}, SOON), midstream.QuotaError),
        (HttpError(400), midstream.BadRequestError),
        (HttpError(401), midstream.AuthenticationError),
        (HttpError(400, {"error": {"code": "context_length_exceeded"}}), midstream.ContextTooLongError),
        (HttpError(429, headers={"retry-after": "86400"}), midstream.RateLimitError),
    ],
)
async def test_what_another_try_cannot_mend_is_raised_at_once(wire, refusal, kind):
    with Server([refusal, "Hi"]) as server, pytest.raises(kind) as caught:
        await agent_on(server, wire).ask_and_collect("Hello")
    assert (type(caught.value), caught.value.result.stop_reason, len(server.requests)) == (kind, "error", 1)
