"""Small pieces for tests of the loop."""

import asyncio

from midstream import Agent, Gadget, History
from midstream.testing import ScriptedModel

call = ScriptedModel.call


def scripted(*replies, native=False, **options):
    return Agent(ScriptedModel(replies, protocol="native" if native else "blocks"), **options)


async def events_of(run):
    return [event async for event in run]


def types(events, *wanted):
    return [event.type for event in events if event.type in wanted]


def statuses(result):
    return {outcome.invocation_id: outcome.status for outcome in result.gadget_results}


def told(agent, number=-1):
    """All the text of one of a scripted model's requests."""
    messages = agent.model.requests[number].messages
    return "\n".join(getattr(part, "text", "") for message in messages for part in message.parts)


def assert_continuable(history):
    """Every call has its result straight after it, no reply is empty, and JSON keeps all of it."""
    assert History.from_json(history.to_json()) == history
    messages = history.messages
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        assert message.parts
        if message.calls:
            assert following is not None
            assert [c.invocation_id for c in message.calls] == [r.invocation_id for r in following.results]


class Probe:
    """A gadget, `name(tag)`, that logs when it starts and ends, and that can be held."""

    def __init__(self, name="work", *, held=(), log=None, **options):
        self.log = [] if log is None else log
        self._signals = {}
        self._held = set(held)
        self.gadget = Gadget(execute=self._work, name=name, **options)

    async def _work(self, tag: str) -> str:
        self.log.append(f"+{tag}")
        self.started(tag).set()
        try:
            if tag in self._held:
                await self.release(tag).wait()
            if tag.startswith("fail"):
                raise RuntimeError(f"{tag} broke")
        finally:
            self.log.append(f"-{tag}")
            self.ended(tag).set()
        return f"did {tag}"

    @property
    def ran(self):
        return [entry[1:] for entry in self.log if entry[0] == "+"]

    def started(self, tag):
        return self._signals.setdefault(("started", tag), asyncio.Event())

    def ended(self, tag):
        return self._signals.setdefault(("ended", tag), asyncio.Event())

    def release(self, tag):
        return self._signals.setdefault(("release", tag), asyncio.Event())


async def settle():
    """Let every task go as far as it can without the clock or the network."""
    for _ in range(50):
        await asyncio.sleep(0)


def shown_text(events):
    text = ""
    for event in events:
        if event.type == "text":
            text += event.content
        elif event.type == "retry":
            text = text[: len(text) - event.discarded]
    return text
