"""A view's calls, from their first arguments to their results."""

from __future__ import annotations

from collections.abc import Mapping

from midstream import GadgetCall, GadgetProgressEvent, GadgetResult
from midstream._core.events import WAIT_OF_REQUEST, OpenRequest
from midstream.integrations._web.allowance import Allowance
from midstream.integrations._web.http import as_json
from midstream.integrations._web.items import Call, Request
from midstream.integrations._web.sheet import Sheet


class Calls:
    """`imported_ids` are those under which a client knows the open calls and requests of an import."""

    def __init__(self, sheet: Sheet, allowance: Allowance, imported_ids: Mapping[str, str]) -> None:
        self.open: dict[str, Call] = {}  # by invocation id
        self._sheet = sheet
        self._allowance = allowance
        self.imported_ids = dict(imported_ids)
        self._unshown: set[str] = set()  # the invocation ids of a script's calls that are no items

    def write(self, name: str, invocation_id: str, delta: str) -> None:
        call = self.open.get(invocation_id) or self._begin(name, invocation_id)
        self._sheet.add(None)
        if call.is_json is None and delta.strip():
            call.is_json, delta = delta.lstrip().startswith("{"), delta.lstrip()
        if call.is_json and delta and call.parameters is None:
            call.arguments.append(delta)
            self._sheet.screen.call_grew(call, delta)

    def close(self, written: GadgetCall) -> None:
        script = self._owner_of(written.invocation_id)
        if "/" in written.invocation_id and not (script and self._allowance.admits_call_of(script)):
            self._unshown.add(written.invocation_id)
        else:
            self._close(written)

    def cut(self, *, keep_scripts: bool) -> bool:
        """Take back the calls that are not closed. Gives whether there were any."""
        cut = [
            id for id, c in self.open.items() if c.parameters is None and not (keep_scripts and c.children)
        ]
        for call in map(self.open.pop, cut):
            call.turn.items.remove(call)
            self._sheet.screen.call_cut(call)
        return bool(cut)

    def report(self, event: GadgetProgressEvent) -> None:
        path = event.invocation_id
        call = self.open.get(path) or self._owner_of(path)
        while event.event and event.event.type == "gadget_progress" and event.event.event:
            event = event.event
            path += f"/{event.invocation_id}"
        inner = event.event  # what a sub-agent at that path has done
        if inner and inner.type == "gadget_result":
            if (id := f"{path}/{inner.result.invocation_id}") in self.open:
                self.end(id, inner.result)
        elif inner and inner.type == "gadget_progress" and inner.data is not None:
            event = inner
        if call and (event.message or event.data is not None):
            call.data = call.data if event.data is None else event.data
            self._sheet.screen.call_reported(call, event.message, event.data)

    def end(self, invocation_id: str, result: GadgetResult) -> None:
        sheet = self._sheet
        self._unshown.discard(invocation_id)
        if not (call := self.open.get(invocation_id)):
            if script := self._owner_of(invocation_id):
                sheet.screen.script_called(script, result)
            return
        # A sub-agent that is stopped while it waits does not report its calls.
        for id in [id for id, inner in self.open.items() if inner.parent is call] if call.children else ():
            unreported = GadgetCall("", {}, id)
            self.end(
                id, unreported.outcome("denied" if result.status == "denied" else "interrupted", "Not run.")
            )
        del self.open[invocation_id]
        self._allowance.settle(call, result)
        call.ended = sheet.time if sheet.is_running else None
        sheet.screen.call_ended(call)

    def request(self, asked: OpenRequest) -> Request:
        wait, id = WAIT_OF_REQUEST[asked.type], asked.invocation_id
        call = self.open.get(id) or self._close(asked.call, asked)
        question = asked.question if asked.type == "human_input_required" else ""
        request_id = self.imported_ids.pop(f"{wait}:{id}", f"{wait}-{call.id}")
        return Request(request_id, wait, call, asked.call, question)

    def _owner_of(self, invocation_id: str) -> Call | None:
        """The nearest call above this one that is an item."""
        while "/" in invocation_id:
            invocation_id = invocation_id.rpartition("/")[0]
            if call := self.open.get(invocation_id):
                return call
        return None

    def _begin(self, name: str, invocation_id: str, asked: OpenRequest | None = None) -> Call:
        sheet, parent = self._sheet, self._owner_of(invocation_id)
        id = self.imported_ids.pop(invocation_id, None)
        if parent:
            parent.children += 1
            call = Call(id or f"{parent.id}/{parent.children}", name, parent.reply_id, parent.turn, parent)
            if asked and not (id or invocation_id in self._unshown):
                call.relays = WAIT_OF_REQUEST[asked.type]
        else:
            sheet.end_speech()
            sheet.reply_id = sheet.reply_id or sheet.new_id()
            call = Call(id or sheet.new_id(), name, sheet.reply_id, sheet.turn)
        if asked or call.turn is not sheet.turn:
            call.turn.items.append(call)
        else:
            sheet.add(call, is_written=not parent)
        self.open[invocation_id] = call
        sheet.screen.call_began(call)
        return call

    def _close(self, written: GadgetCall, asked: OpenRequest | None = None) -> Call:
        id, screen = written.invocation_id, self._sheet.screen
        call = self.open.get(id) or self._begin(written.gadget_name, id, asked)
        call.parameters = written.parameters
        if not call.arguments:
            call.arguments.append(as_json(written.parameters))
            screen.call_grew(call, call.arguments[0])
        screen.call_closed(call)
        return call
