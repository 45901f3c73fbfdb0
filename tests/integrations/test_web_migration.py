"""What the web app of each earlier release kept in its store, and what its client held, comes across."""

import json
from pathlib import Path

import pytest
from integrations.browser import by_header, cancelled, fetch, held, message, post, resolved, text_of, values

from midstream import Agent, Store, StoreError, UsageError, gadget
from midstream.gadgets import AskUser
from midstream.integrations.ag_ui import AgentApp
from midstream.testing import ScriptedModel


class OldStore(dict):
    async def put(self, key, value):
        self[key] = value

    async def take(self, key):
        return self.pop(key, None)


def scripted(reply):
    return ScriptedModel(lambda _: reply, protocol="native")


class Upgraded:
    def __init__(self, case, release="84f21f2"):
        stored = json.loads((Path(__file__).parent / "stored" / f"web-{release}.json").read_bytes())[case]
        self.old, self.messages, self.asked = (
            OldStore(stored["store"]),
            stored["messages"],
            stored["interrupts"],
        )
        self.resume = [
            resolved(each, approved=True) if each["reason"] == "tool_call" else resolved(each, answer="Rent.")
            for each in self.asked
        ]
        self.paid, self.model = [], scripted("Front.")

    def app(self, store=None):
        @gadget(needs_approval=True)
        def pay(amount: int) -> str:
            self.paid.append(amount)
            return "paid"

        def look() -> str:
            raise AssertionError("It ran before the pause.")

        def close() -> str:
            return "closed"

        gadgets = [
            *(look, pay, AskUser, gadget(close, exclusive=True)),
            Agent(scripted("Clerk."), gadgets=[pay]).as_gadget(name="clerk"),
            Agent(scripted("Billing."), gadgets=[pay]).as_handoff(name="billing"),
        ]
        agent = Agent(self.model, gadgets=gadgets, scripts=True)
        return AgentApp(agent, store=store or Store(), authenticate=by_header, migrate_from=self.old)


@pytest.mark.parametrize(
    ("release", "case", "answer"),
    [
        ("6118d34", "pause", "Front."),
        ("84f21f2", "pause", "Front."),
        ("84f21f2", "script", "Front."),
        ("84f21f2", "sub-agent", "Front."),
        ("84f21f2", "pause after a hand-off", "Billing."),
    ],
)
async def test_a_pause_resumes_once_under_the_ids_that_its_client_has(host, release, case, answer):
    site = Upgraded(case, release)
    url = await host(site.app())
    assert (await post(url, *site.messages, resume=site.resume, user="bob"))[-1]["code"] == "invalid_input"
    for _ in range(2):
        events = await post(url, *site.messages, resume=site.resume)
        assert (text_of(events), site.paid, site.old) == (answer, [5], {})
        assert {each["toolCallId"] for each in site.asked} <= {
            *values(events, "TOOL_CALL_RESULT", "toolCallId")
        }
    after = held(events, *site.messages)
    assert {m["content"] for m in site.messages if m.get("content") and case != "script"} <= {
        m.get("content") for m in after
    }
    said = [
        (m["id"], m["content"]) for m in (await fetch(url, id="thread"))["messages"] if m["role"] == "user"
    ]
    assert said == [(m["id"], m["content"]) for m in site.messages if m["role"] == "user"]
    if case == "pause":
        assert [r.text for r in site.model.requests[0].messages[-1].results] == [
            "seen",
            "paid",
            "Rent.",
            "closed",
        ]


async def test_a_pause_can_be_cancelled_with_a_new_message(host):
    site = Upgraded("pause")
    resume = [cancelled(each) for each in site.asked]
    await post(await host(site.app()), *site.messages, message("u3", "Forget it."), resume=resume)
    assert (site.paid, site.model.requests[0].messages[-1].text) == ([], "Forget it.")


@pytest.mark.parametrize(
    ("case", "answer"), [("hand-off", "Billing."), ("pause after a hand-off", "Billing.")]
)
async def test_a_thread_stays_with_the_agent_that_it_was_handed_to(host, case, answer):
    site = Upgraded(case)
    url = await host(site.app())
    assert (text_of(await post(url, *site.messages, message("u2"))), site.paid) == (answer, [])
    assert text_of(await post(url, message("u1", "Hello instead."))) == "Front."


async def test_the_model_reads_the_summary_and_the_page_keeps_every_turn(host):
    site = Upgraded("summary")
    url = await host(site.app())
    await post(url, *site.messages, message("next"))
    read = " ".join(each.text for each in site.model.requests[0].messages)
    assert ("They like trains." in read, read.count("word") == 8 * 300, site.old) == (True, False, {})
    assert (await fetch(url, id="thread"))["messages"][:-2] == site.messages


async def test_a_pause_stays_in_the_old_store_until_the_new_one_has_it(host, monkeypatch):
    async def fail(*_):
        raise StoreError("The disk is full.")

    site = Upgraded("pause")
    url = await host(site.app())
    with monkeypatch.context() as patch:
        patch.setattr("midstream.Conversation._import", fail)
        assert (await post(url, *site.messages, resume=site.resume))[-1]["code"] == "StoreError"
    assert (text_of(await post(url, *site.messages, resume=site.resume)), site.paid) == ("Front.", [5])


def test_an_old_store_in_the_place_of_a_new_one_is_told_where_it_goes():
    with pytest.raises(UsageError, match="migrate_from"):
        AgentApp(Agent(scripted("")), store=OldStore())
