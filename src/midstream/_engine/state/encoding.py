"""Entries, events and errors as JSON data, and back. Stores keep this form, so it may only grow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from midstream._core import errors
from midstream._core.encoding import plain
from midstream._core.events import Event, GadgetProgressEvent, ObjectEvent, RetryEvent, TextEvent
from midstream._engine.state.entries import Concluded, Entry, Finished, Grew, Loaded, Opened, StepEnded
from midstream._engine.state.state import State

Json = dict[str, Any]

_ENTRIES = {kind.__name__: kind for kind in get_args(Entry)}
_EVENTS = {kind.type: kind for kind in get_args(Event)}


def entry_data(state: State, entry: Entry) -> Json:
    """For an entry that is about to be applied to `state`."""
    if isinstance(entry, StepEnded | Concluded) and entry.judgement and entry.judgement.object is not None:
        value = to_jsonable_python(entry.judgement.object, fallback=str, inf_nan_mode="null")
        entry = replace(entry, judgement=replace(entry.judgement, object=value))
    data: Json = {"entry": type(entry).__name__, **plain(entry, "log")}
    if state.path:
        data["path"] = state.path
    match entry:
        case Finished(result) if state.step:
            stored, record = data["result"], state.step.calls[result.invocation_id]
            del stored["type"], stored["gadget_name"]
            if result.parameters == (record.prepared or record.call).parameters:
                del stored["parameters"]
            if result.unexpected:
                stored["unexpected"] = True
        case Opened(answers=answers) | Loaded(answered=answers):
            data["answers" if isinstance(entry, Opened) else "answered"] = {
                id: plain(answer, "log") for id, answer in answers.items()
            }
        case Grew(beginning=(name, clock, seed)):
            data["beginning"] = [name, clock.isoformat(), seed]
    return data


def read_entry(root: State, data: Json) -> tuple[State, Entry]:
    """The entry, and the state that it is for. Raises ValueError or LookupError if it is damaged."""
    state, kind = root.at(data.get("path", "")), _ENTRIES[data["entry"]]
    if kind is Finished and state.step:
        record = state.step.calls[data["result"]["invocation_id"]]
        call = record.prepared or record.call
        result = {"gadget_name": call.gadget_name, "parameters": call.parameters, **data["result"]}
        data = {**data, "result": result}
    return state, reader_of(kind)(data)


def event_data(event: Event) -> Json:
    data: Json = plain(event, "log")
    return data


def read_event(data: Json, partial_after: Callable[[str], Callable[[], Any]]) -> Event:
    """`partial_after` takes each delta of an object, and gives the way to the object so far."""
    match data["type"]:
        case "text":
            return TextEvent(data["content"], data.get("step", 1))
        case "object":
            return ObjectEvent(data["delta"], partial_after(data["delta"]))
        case "retry":
            error = read_error(data["error"])
            return RetryEvent(data["attempt"], data["delay"], error, data["discarded"], data.get("model"))
        case "gadget_progress":
            inner = read_event(data["event"], lambda _: lambda: None) if data.get("event") else None
            name, id = data["gadget_name"], data["invocation_id"]
            return GadgetProgressEvent(name, id, data["message"], inner, data.get("data"))
    event: Event = reader_of(_EVENTS[data["type"]])(data)
    return event


def error_data(error: BaseException) -> Json:
    """Of an error that is not ours, only the type: its text could hold a secret."""
    if not isinstance(error, errors.MidstreamError):
        return {"type": type(error).__name__, "message": "The process that ran it has the details."}
    names = (
        ("status", "request_id", "retry_after", "retryable") if isinstance(error, errors.ModelError) else ()
    )
    fields = {name: getattr(error, name) for name in names}
    if isinstance(error, errors.InvalidOutput):
        fields["text"] = error.text
    return {"type": type(error).__name__, "message": str(error), "fields": fields}


def read_error(data: Json) -> errors.MidstreamError:
    kind = getattr(errors, data["type"], None)
    if isinstance(kind, type) and issubclass(kind, errors.MidstreamError):
        return kind(data["message"], **data.get("fields", {}))
    return errors.MidstreamError(f"{data['type']}: {data['message']}")


@cache
def reader_of(kind: Any) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_python
