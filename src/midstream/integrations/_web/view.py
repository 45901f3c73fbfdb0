"""The fold from a conversation's log to its turns. It tells a screen of each change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from midstream import (
    Citation,
    Document,
    Event,
    GadgetCall,
    GadgetProgressEvent,
    Image,
    Message,
    RunResult,
    Text,
)
from midstream._core.events import OpenRequest
from midstream._store.batches import Followed, length_of
from midstream.integrations._web.allowance import Allowance
from midstream.integrations._web.calls import Calls
from midstream.integrations._web.items import Request, Said, Turn
from midstream.integrations._web.log import Failed, Loaded, Opened, Record, claim_of
from midstream.integrations._web.sheet import Sheet

# The note with the ids under which a client knows the open calls and requests of an imported pause.
IMPORTED_IDS = "web_ids"


class View(Sheet):
    def __init__(self, imported_ids: Mapping[str, str], *, shows_errors: bool) -> None:
        super().__init__()
        self.turns: list[Turn] = []
        self.pending: list[Request] = []
        self.requests: dict[str, Request] = {}  # all that these turns have made
        self.dropped_ids: set[str] = set()  # of the user's messages in turns that were taken back
        self.allowance = Allowance(shows_errors=shows_errors)
        self._calls = Calls(self, self.allowance, imported_ids)
        self._shown_early = 0  # messages that wait behind a pause

    @property
    def is_at_rest(self) -> bool:
        """Whether no later record can change an item that it has."""
        return not (self.is_running or self._calls.open or self._step)

    def copy(self) -> View:
        """Of one that is at rest. They share their items, and all turns but the last."""
        other = copy(self)
        other.turns, other.requests = [*self.turns], {**self.requests}
        other.dropped_ids, other._chunks, other._holders = {*self.dropped_ids}, [], []
        other.allowance = self.allowance.copy()
        other._calls = Calls(other, other.allowance, self._calls.imported_ids)
        other._own_last_turn()
        return other

    def fold(self, records: Iterable[Record]) -> None:
        for record in records:
            self.apply(record)
        if self._object:
            self.turn.output = self._object.partial

    def said(self) -> list[Said]:
        """All the user's messages, in order."""
        items = (item for turn in self.turns for item in (turn.prompt, *turn.items))
        return [item for item in items if isinstance(item, Said)]

    def show_waiting(self, messages: Sequence[Message]) -> None:
        """Add those that were sent to a pause, which its log does not have yet."""
        if messages and not self.is_running:
            self._show_queued(messages)

    def apply(self, record: Record) -> None:
        if isinstance(record, Followed):
            position, event, self.time = record
            speech = self._prose if self._prose is self._speech else None
            if speech and event.type == "text" and position == self.position + len(event.content):
                self._grow(speech, event.content)  # the short way, for nearly every event
            else:
                self._move_to(position - length_of(event))
                self._show(event)
            self.position = position
        elif isinstance(record, Failed):
            self.turn.error = record
        else:
            # A conversation that is deleted and begun again must not give out the same ids.
            self._salt, self.time = self._salt or f"{round(record.time * 1_000):x}", record.time
            self._move_to(record.position)
            if isinstance(record, Opened):
                self._open(record)
            else:
                self._load(record)

    def _move_to(self, position: int) -> None:
        has_new_holder = claim_of(position) != claim_of(self.position)
        self.position = position
        if has_new_holder:  # a reply does not outlast its process
            self._step_began = self.time
            self._settle()

    def _show(self, event: Event) -> None:
        match event.type:
            case "text":
                self._say("text", event.content)
            case "thinking":
                self._say("reasoning", event.content)
            case "gadget_arguments":
                self._calls.write(event.gadget_name, event.invocation_id, event.delta)
            case "gadget_call":
                self._calls.close(event.call)
            case "gadget_progress" if not event.gadget_name:
                self._mark_time(event)
            case "gadget_progress":
                self._calls.report(event)
            case "gadget_result":
                self._calls.end(event.result.invocation_id, event.result)
            case "hosted_call":
                self._aside("hosted_call", {"name": event.name, "input": event.input})
            case "citation":
                self._cite(event)
            case "handoff":
                self._aside("handoff", {"name": event.name})
            case "object":
                self._grow_object(event)
            case "retry":
                self._settle(was_revised=self._withdraw(event))
                self._forget_object(is_withdrawn=True)
            case "user_message":
                self._steer([] if self._shown_early else [event.message])
                self._shown_early = max(self._shown_early - 1, 0)
                self._forget_object(is_withdrawn=True)
            case "step_finish":
                self._end_step()
            case "finish":
                self._finish(event.result)

    def _open(self, mark: Opened) -> None:
        if mark.prompt:
            self._show_queued(mark.queued)
        if mark.prompt or not self.turns:
            self._begin_turn(mark.prompt, mark.time)
        self.is_running, self.pending, self._step_began = True, [], mark.time
        self.turn.ended = self.turn.error = None

    def _begin_turn(self, prompt: Message | None, time: float | None) -> None:
        self.turn = Turn(self.new_id(), self._said(prompt) if prompt else None, time)
        self.turns.append(self.turn)

    def _finish(self, result: RunResult[Any]) -> None:
        turn = self.turn
        self._end_step()
        self._forget_object(is_withdrawn=False)
        if result.object is not None:
            turn.output = to_jsonable_python(result.object, fallback=str, inf_nan_mode="null")
            self.screen.output(turn.output)
            self._say("output", to_json(turn.output).decode())
        self._wait_for(result.pending)
        self._show_queued(result.history.queued)
        self._end_step()
        if turn.results and turn.results[-1].stop_reason == "paused":  # this result counts that one in
            turn.results.pop()
        turn.results.append(result)
        self.is_running, turn.ended = False, self.time

    def _wait_for(self, pending: Sequence[OpenRequest]) -> None:
        self.pending = [self._calls.request(asked) for asked in pending]
        for request in self.pending:
            request.is_repeated = request.id in self.requests
            self.requests[request.id] = request

    def _end_step(self) -> None:
        self._settle(keep_scripts=False)
        super()._end_step()

    def _settle(self, *, was_revised: bool = False, keep_scripts: bool = True) -> None:
        """Close what is open. A script that has made calls outlasts its reply, and closes later."""
        self.end_speech()
        self.screen.settled(was_revised=self._calls.cut(keep_scripts=keep_scripts) or was_revised)
        self.reply_id = ""

    def _said(self, message: Message) -> Said:
        parts = [
            part.text if isinstance(part, Text) else self.allowance.attach(self.new_id(), part)
            for part in message.parts
            if isinstance(part, Text | Image | Document)
        ]
        return Said(message.id or self.new_id(), message, parts)

    def _steer(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self.turn.items.append(said := self._said(message))
            self.screen.said(said)
        self._settle()

    def _show_queued(self, queued: Sequence[Message]) -> None:
        self._steer(queued[self._shown_early :])
        self._shown_early = len(queued)

    def _cite(self, source: Citation) -> None:
        self._aside("citation", {"url": source.url, "title": source.title, "citedText": source.cited_text})

    def _mark_time(self, mark: GadgetProgressEvent) -> None:
        if call := self._calls.open.get(mark.invocation_id):
            self.screen.call_started(call)
        elif not mark.invocation_id:
            if self._step and not mark.data:
                self.add(None)
            self.screen.writing(is_active=mark.data)

    def _load(self, mark: Loaded) -> None:
        messages = [message for message in mark.transcript if not message.by_library]
        if not self.turns:
            self._import(messages)
        elif dropped := self.said()[sum(message.role == "user" for message in messages) :]:
            self._go_back(dropped)
        self._wait_for(mark.pending)

    def _go_back(self, dropped: Sequence[Said]) -> None:
        self.dropped_ids.update(said.id for said in dropped)
        while (turn := self.turns[-1]).prompt is not dropped[0] and dropped[0] not in turn.items:
            self.turns.pop()
        if turn.prompt is dropped[0]:
            self.turns.pop()
        self._own_last_turn()
        if dropped[0] in self.turn.items:
            del self.turn.items[self.turn.items.index(dropped[0]) :]
        self.requests, self._shown_early = {}, 0

    def _own_last_turn(self) -> None:
        """Make it the one that is written to. Another view may have it too."""
        if self.turns:
            last = self.turns[-1]
            self.turns[-1] = replace(last, items=[*last.items], results=[*last.results])
        self.turn = self.turns[-1] if self.turns else Turn("", None)

    def _import(self, messages: Sequence[Message]) -> None:
        taken = {message.id for message in messages if message.role == "user"}
        for message in messages:
            if message.role == "user" or (message.role == "assistant" and not self.turns):
                self._begin_turn(message if message.role == "user" else None, None)
            if message.role == "assistant":
                self._import_reply(message, None if message.id in taken else message.id)
                taken.add(message.id)
            for result in message.results:
                self._calls.end(result.invocation_id, result)

    def _import_reply(self, reply: Message, id: str | None) -> None:
        """`id` is the one that its client gave it."""
        self.turn.id = id if id and not self.turn.items else self.turn.id
        self._say("text", reply.text)
        self.reply_id = id or self.reply_id
        if self._speech:
            self._speech.id = self.reply_id
        for part in reply.parts:
            if isinstance(part, Citation):
                self._cite(part)
            elif isinstance(part, GadgetCall):
                self._calls.close(part)
        self._end_step()
