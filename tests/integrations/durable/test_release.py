"""Runs that the workers of earlier releases left. Those are taken from this repository's history."""

import asyncio
import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from integrations.durable.agents import only, statuses
from integrations.durable.cluster import ROOT, UNKNOWN, call, outcomes, seen
from integrations.durable.worker import durable_agent
from support.runs import assert_continuable, shown_text
from support.server import Arguments, Call, HttpError, Stall

from midstream import AuthenticationError

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]

# Each line of its input is `start`, `follow` or a method of a run, then the run's id, then any arguments.
CLIENT = """
import asyncio, contextlib, json, sys
from temporalio.client import Client
import midstream
from worker import durable_agent

async def main(address, queue):
    assert midstream.History.version < 3
    client = await Client.connect(address)
    plain = durable_agent(queue, None, "http://127.0.0.1:1", 4)
    typed = durable_agent(f"{queue}-typed", None, "http://127.0.0.1:1", 4, list[int])
    for command, id, *arguments in map(str.split, sys.stdin):
        agent, events = typed if "typed" in id else plain, []
        if command == "start":
            await agent.start(client, id, id=f"{queue}/{id}")
        elif command == "follow":
            with contextlib.suppress(midstream.AuthenticationError):
                async for event in agent.attach(client, f"{queue}/{id}"):
                    events.append(json.loads(event.to_json()))
        else:
            await getattr(agent.attach(client, f"{queue}/{id}"), command)(*arguments)
        print(json.dumps(events), flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


def run_script(code):
    return Call("RunScript", {"code": code}, id="s")


CLOSED = 'await pay(item="cut-1")\nawait pay(item="cut-2", hold="x")\n'
REPLIES = {
    "queued": [],
    "ended": [["Paying. ", call("pay", "ended")]],
    "typed": ["[1, 2]"],
    "failed": [[call("pay", "failed")], HttpError(401, {"error": {"message": "No."}})],
    "cancelled": [[call("refund", "cancelled")]],
    "paused": [[call("pay", "first")], [call("refund", "answered"), call("refund", "open")]],
    "killed": [
        [
            "Kept. ",
            call("pay", "done"),
            call("pay", "running", "x"),
            call("look", "safe", "x"),
            "Lost.",
            Stall(),
        ]
    ],
    "script-paused": [run_script('[await pay(item="sp-1"), await refund(item="sp-2")]')],
    "script-killed": [run_script('[await late(item="sk-1"), await look(item="sk-2", hold="x")]')],
    "script-unknown": [run_script('await late(item="su-1", hold="x")\nawait pay(item="su-2")')],
    "script-cut": [
        [
            "Kept. ",
            Call("RunScript", json.dumps({"code": CLOSED})[:-2], id="s"),
            Arguments("await p"),
            Stall(),
        ]
    ],
    "delegating": [Call("clerk", {"task": "delegated"}, id="c")],
    "delegated": [[call("pay", "sub-1")], [call("refund", "sub-2")]],
}


def model(request):
    """The prompt names the run, and the model's own replies so far say how far it is."""
    messages = [message for message in request.body["messages"] if message["role"] != "system"]
    replies = REPLIES[messages[0]["content"]]
    return next(iter(replies[sum(message["role"] == "assistant" for message in messages) :]), "The end.")


class Release:
    """Its worker and its client, each in a process of its own."""

    def __init__(self, cluster, commit):
        archive = subprocess.run(
            ["git", "archive", commit, "src"], cwd=ROOT, capture_output=True, check=False
        )
        if archive.returncode:
            pytest.skip("this checkout has no history that reaches the release")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as sources:
            sources.extraction_filter = getattr(tarfile, "data_filter", None)
            sources.extractall(cluster.folder)
        env = {**os.environ, "PYTHONPATH": str(cluster.folder / "src")}
        program = [sys.executable, "-c", CLIENT, cluster.address, cluster.queue]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._client = cluster.enter_context(
            subprocess.Popen(program, env=env, cwd=Path(__file__).parent, **pipes)
        )
        cluster.callback(self._client.kill)
        self.worker = cluster.worker(env)

    def ask(self, *words):
        print(*words, file=self._client.stdin, flush=True)
        return json.loads(self._client.stdout.readline())


def is_request(event):
    return event.type == "approval_required"


def has_all(new, old):
    """Whether JSON data is the same, but for fields that have been added since."""
    if isinstance(old, dict):
        return all(has_all(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(has_all, new, old))
    return new == old


@pytest.mark.parametrize("commit", ["6118d34", "84f21f2"])
async def test_runs_that_a_release_left_finish_on_todays_workers(cluster, commit):
    cluster.serve(model)
    old, has_scripts = Release(cluster, commit), commit != "6118d34"
    typed = durable_agent(f"{cluster.queue}-typed", None, cluster.server.url, output=list[int])
    runs = {
        id: (typed if id == "typed" else cluster.agent).attach(cluster.client, f"{cluster.queue}/{id}")
        for id in REPLIES
    }
    ended, left = ["ended", "typed", "failed", "cancelled"], ["paused", "killed"]
    if has_scripts:
        left += ["script-paused", "script-killed", "script-unknown", "script-cut", "delegating"]
    for id in ended + left:
        old.ask("start", id)
    for id in ["cancelled", "paused", *["script-paused", "delegating"] * has_scripts]:
        await seen(runs[id], is_request)
    old.ask("cancel", "cancelled")
    as_it_gave = {id: old.ask("follow", id) for id in ended}
    await seen(runs["killed"], lambda event: event.type == "gadget_result")
    await seen(runs["killed"], lambda event: event.type == "text" and "Lost" in event.content)
    held = {"running", "safe", *["sk-2", "su-1", "cut-2"] * has_scripts}
    await cluster.until(lambda: held <= {*cluster.ledger("start")})
    old.worker.kill()
    old.worker.wait()
    old.ask("approve", "paused", "answered")
    old.ask("start", "queued")
    cluster.release("x")

    assert [request.invocation_id for request in await runs["paused"].pending()] == ["open"]
    await runs["paused"].send("And hurry.")
    await runs["paused"].deny("open", "No.")
    if has_scripts:
        old.ask("send", "script-paused", "Quickly.")
        old.ask("approve", "script-paused", "s/2")
        await runs["delegating"].approve("c/sub-2")

    async def follow(id):
        events = []
        with pytest.raises(AuthenticationError) if id == "failed" else contextlib.nullcontext():
            async for event in runs[id]:
                events.append(event)
        assert_continuable(events[-1].result.history)
        return id, events

    async with cluster.agent.worker(cluster.client):
        events = dict(await asyncio.gather(*map(follow, [*ended, *left, "queued"])))

    for id in ended:
        now = [json.loads(event.to_json()) for event in events[id]]
        if id != "cancelled":  # whose last words to the model have changed
            assert has_all(now, as_it_gave[id])
        assert [event["type"] for event in now] == [event["type"] for event in as_it_gave[id]]
    assert [events[id][-1].result.stop_reason for id in ended] == ["done", "done", "error", "cancelled"]
    assert events["typed"][-1].result.object == [1, 2]
    check_plain_runs(events)
    started = ["answered", "done", "ended", "failed", "first", "running", "safe", "safe"]
    if has_scripts:
        check_runs_with_children(events)
        started += ["cut-1", "cut-2", "sk-1", "sk-2", "sk-2", "sp-1", "sp-2", "su-1", "sub-1", "sub-2"]
    assert sorted(cluster.ledger("start")) == sorted(started)


def said(events):
    return [message.text for message in events[-1].result.new_messages if message.text]


def check_plain_runs(events):
    paused, killed = events["paused"], events["killed"]
    assert outcomes(paused) == {"first": "ok", "answered": "ok", "open": "denied"}
    assert [event.invocation_id for event in filter(is_request, paused)] == ["answered", "open"]
    assert [event.step for event in only(paused, "text")][-1] == 3
    assert said(paused) == ["paused", "And hurry.", "The end."]
    assert outcomes(killed) == {"done": "ok", "running": "unknown", "safe": "ok"}
    assert (shown_text(killed), shown_text(events["queued"])) == ("Kept. The end.", "The end.")
    for result in paused[-1].result, killed[-1].result:
        assert result.usage == sum((step.usage for step in result.steps[1:]), result.steps[0].usage)


def check_runs_with_children(events):
    def told(id):
        (result,) = events[id][-1].result.gadget_results
        return result.text

    assert told("script-paused") == "['did sp-1', 'did sp-2']"
    assert said(events["script-paused"]) == ["script-paused", "Quickly.", "The end."]
    assert told("script-killed") == "['did sk-1', 'did sk-2']"
    for id in "script-paused", "script-killed":
        assert statuses(events[id]) == [("s/1", "ok"), ("s/2", "ok"), ("s", "ok")]
    assert statuses(events["script-unknown"]) == [("s/1", "interrupted"), ("s", "interrupted")]
    assert statuses(events["script-cut"]) == [("s/1", "ok"), ("s/2", "interrupted"), ("s", "interrupted")]
    assert all(words in told("script-cut") for words in ("line 2", '"cut-1"', UNKNOWN))
    assert shown_text(events["script-cut"]) == "Kept. The end."
    assert (told("delegating"), len(only(events["delegating"], "approval_required"))) == ("The end.", 1)
