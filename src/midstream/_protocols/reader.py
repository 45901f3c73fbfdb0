"""One reply, read in either call protocol."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pydantic_core import to_json

from midstream._core.errors import LimitExceeded, ModelError, UsageError
from midstream._core.limits import MAX_REPLY_CHARACTERS
from midstream._core.messages import Citation, ProviderData
from midstream._core.model import CallDelta, Delta, HostedCall, Request, Stop, ThinkingDelta
from midstream._core.usage import Bill, Usage
from midstream._protocols import drafts, habits
from midstream._protocols.items import (
    CallClosed,
    CallOpened,
    Item,
    Retracted,
    Signature,
    only_prose,
)
from midstream._protocols.native import NativeReader

_ONLY_REASONING = "The reply had only reasoning, with no answer and no call."
_LEAKED_CALL = (
    "The reply had a call written as text, which did not run. Put one that you only quote in backticks."
)
_DRAFT_RAN = (
    "{name} wrote a call inside its reasoning, which had no opening tag, and the call may have run. Turn on "
    "the server's reasoning parser, or use native calls."
)
_LONGEST_CLOSER = 16


class ReplyReader:
    """Turns deltas into items. `problem` says why a reply that ended cleanly, with no call, is no answer.

    `said` gives the prose of the items that were handed over so far.
    """

    def __init__(self, request: Request, gadgets: Mapping[str, Signature], said: Callable[[], str]) -> None:
        self.usage: Usage | None = None
        self.bill: Bill | None = None
        self.stop: Stop | None = None
        self.problem: str | None = None
        self.request = request  # as the model is to get it
        self._gadgets = gadgets
        self._said = said
        self._native = NativeReader(gadgets)
        self._blocks = None
        if request.markers:  # imported here, so that programs with native calls start sooner
            from midstream._protocols.blocks import BlockReader, as_text

            self._blocks = BlockReader(gadgets, request.markers) if gadgets else None
            self.request = as_text(request, request.markers)
        self._tags: habits.TagFilter | None = None  # made at the first text
        self._characters = 0
        self._reasoned = self._called = False
        self._drafts: list[Item] = []  # all from the first block on, while it may be part of the reasoning
        self._tail: str | None = None  # the latest prose, while a block that was let go may prove a draft

    def feed(self, deltas: Sequence[Delta], out: list[Item]) -> None:
        """Fill `out` with the items of one network read."""
        characters = self._characters
        text = "" if self._blocks or self._native.count else only_prose(deltas)
        if text and (self._tags or self._new_tags()).passes(text):
            out += deltas  # type: ignore[arg-type]
            characters, deltas = characters + len(text), ()
        for delta in deltas:
            if not isinstance(delta, str):
                characters += self._take(delta, out)
                continue
            characters += len(delta)
            if self._native.waiting and (delta.strip() or not delta):
                self._native.confirm(out)
            (self._tags or self._new_tags()).feed(delta, out)
        self._characters = characters
        if characters > MAX_REPLY_CHARACTERS:
            raise LimitExceeded(
                f"The reply is longer than {MAX_REPLY_CHARACTERS:,} characters. Set max_tokens."
            )
        if self._drafts:
            self._drafts += out
            out.clear()
        elif self._tail is not None:
            self._watch_for_closer(out)
        elif not self._called and (self._native.count or (self._blocks and self._blocks.call)):
            self._at_first_call(out)

    def finish(self, out: list[Item]) -> None:
        """The stream has ended with a `Stop`."""
        assert self.stop
        clean = self.stop.reason in ("done", "continue")
        # A reply that was cut off may not have come to the end of its reasoning.
        out += self._drafts if clean else [item for item in self._drafts if not isinstance(item, CallClosed)]
        if self._tags:
            self._prose(self._tags.release(out), out)
        if self._blocks:
            self._blocks.finish(out, clean=clean)
        if not self._called:
            said = "" if not self._native.count and self._retract_reasoning(out) else self._said()
            if self.stop.reason == "done" and not any(isinstance(item, CallOpened) for item in out):
                self._reread(said + habits.prose_of(out), out)
        if clean:
            self._native.finish(out)
            if self._blocks:
                drafts.learn(self.request.model, began_in_reasoning=False)

    def _take(self, delta: Delta, out: list[Item]) -> int:
        """Gives the size of the delta."""
        if isinstance(delta, CallDelta):
            if self._tags and self._tags.holds_text:
                self._prose(self._tags.release(out), out)
            self._native.feed(delta, out)
            return len(delta.arguments) + len(delta.name) + len(delta.id)
        if isinstance(delta, ThinkingDelta):
            self._reasoned = True
            out.append(delta)
            return len(delta.text)
        if isinstance(delta, (ProviderData, Citation, HostedCall)):
            out.append(delta)
            return len(to_json(delta, fallback=str))
        if isinstance(delta, Usage):
            self.usage = delta
        elif isinstance(delta, Bill):
            self.bill = delta
        elif isinstance(delta, Stop):
            self.stop = delta
        else:
            raise UsageError(f"The model {self.request.model.name!r} gave {delta!r}, which is no delta.")
        return 0

    def _new_tags(self) -> habits.TagFilter:
        self._tags = habits.TagFilter(self.request, self._prose, self._in_block, may_call=bool(self._gadgets))
        return self._tags

    @property
    def _saw_tags(self) -> bool:
        """Whether the text has had reasoning in it."""
        return bool(self._tags and self._tags.saw_reasoning)

    def _prose(self, text: str, out: list[Item]) -> None:
        if self._blocks:
            self._blocks.feed(text, out)
        elif text:
            out.append(text)

    def _in_block(self) -> bool:
        return bool(self._blocks and self._blocks.in_block)

    def _retract_reasoning(self, items: list[Item]) -> bool:
        if not self._tags or self._saw_tags or not habits.retract_reasoning(self._said(), items):
            return False
        self._tags.saw_reasoning = True
        drafts.learn(self.request.model, began_in_reasoning=True)
        return True

    def _at_first_call(self, out: list[Item]) -> None:
        """This is the last chance to take back reasoning that came as prose."""
        if not self._tags:
            self._called = True
            return
        first = next((place for place, item in enumerate(out) if isinstance(item, CallOpened)), None)
        if first is None:  # The only blocks so far were drafts.
            return
        end = first if self._native.count else len(out)
        self._retract_reasoning(items := out[:end])
        out[:end] = items
        in_doubt = not (self._reasoned or self._saw_tags or self._native.count)
        model = self.request.model
        if in_doubt and drafts.must_wait(model, after_prose=self._has_prose(out[:first])):
            self._drafts, out[first:] = out[first:], []
        else:
            self._called = any(isinstance(item, CallOpened) for item in out)
            if in_doubt and not drafts.cannot_draft(model):
                self._tail = habits.prose_of(out)[-_LONGEST_CLOSER:]

    def _has_prose(self, items: list[Item]) -> bool:
        return bool((self._said() + habits.prose_of(items)).strip())

    def _watch_for_closer(self, out: list[Item]) -> None:
        """It is too late to drop the draft, but the run must not go on as if it had been meant."""
        text = f"{self._tail}{habits.prose_of(out)}"
        self._tail = text[-_LONGEST_CLOSER:]
        if habits.has_closer(text):
            self._tail = None
            if not self._saw_tags and habits.lone_closer(self._said() + habits.prose_of(out)):
                drafts.learn(self.request.model, began_in_reasoning=True)
                raise ModelError(_DRAFT_RAN.format(name=self.request.model.name))

    def _reread(self, text: str, out: list[Item]) -> None:
        """Look at the whole of a reply that would be the answer."""
        if not text or text.isspace():
            if self._reasoned or self._saw_tags or (self.usage and self.usage.reasoning_tokens):
                self.problem = _ONLY_REASONING
            elif self.stop and self.stop.detail == "tool_calls":
                self.problem = "The reply ended as if it had made a call, but had none."
        elif self._gadgets:
            bare_json = not self._answer_may_look_like_call()
            may_be_calls = bare_json or text.lstrip().startswith(habits.TAGS)
            if may_be_calls and (calls := habits.whole_calls(text, self._gadgets)):
                out[:] = [item for item in out if not isinstance(item, str)]
                out.append(Retracted("The text so far was a call."))
                for name, parameters in calls:
                    out += (opened := CallOpened(name)), CallClosed(opened, parameters)
            elif habits.may_hold_call(text, self._gadgets, bare_json=bare_json) or (
                self.request.output_schema is None and habits.is_loose_call(text.strip(), self._gadgets)
            ):
                self.problem = _LEAKED_CALL

    def _answer_may_look_like_call(self) -> bool:
        schema = self.request.output_schema
        if schema is None:
            return False
        words = to_json(schema)
        return any(b'"%b":' % key.encode() in words for key in habits.ARGUMENT_KEYS)
