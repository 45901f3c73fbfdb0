"""What a person, or whoever runs a call for us, answers to a request."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic_core import to_jsonable_python

from midstream._core.encoding import ByType, well_formed
from midstream._core.errors import GadgetError, UsageError
from midstream._core.history import Wait
from midstream._core.media import Media
from midstream._gadget.values import render


@dataclass(frozen=True, slots=True)
class Approve:
    """An answer that approves a call, with these `parameters` in place of all that the model wrote."""

    parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        try:
            if not isinstance(to_jsonable_python(self.parameters), dict | None):
                raise ValueError(f"got {type(self.parameters).__name__}")
        except ValueError as error:
            raise UsageError(f"Approve takes parameters as a dict of JSON data: {error}.") from None


@dataclass(frozen=True, slots=True)
class Answer:
    """Any answer in one form. Unless it is `ok`, `text` is the reason for a denial, or a result's error."""

    to: Wait
    ok: bool = True
    text: str = ""
    parameters: dict[str, Any] | None = None
    is_json: bool = False
    attachments: tuple[Annotated[Media, ByType], ...] = ()

    @classmethod
    def of(cls, to: Wait, invocation_id: str, given: object) -> Answer:
        match to, given:
            case _, Answer() as answer if answer.to == to:
                return answer
            case "approval", bool(approved):
                return cls(to, approved)
            case "approval", str(reason):
                return cls(to, False, well_formed(reason))
            case "approval", Approve(parameters):
                return cls(to, parameters=to_jsonable_python(parameters))
            case "question", str(text):
                return cls(to, text=well_formed(text))
            case "result", GadgetError() as error:
                return cls(to, False, well_formed(str(error)))
            case "result", value if not isinstance(value, BaseException | Approve):
                text, attachments, is_json = render(value)
                return cls(to, text=well_formed(text), is_json=is_json, attachments=attachments)
        wanted = {
            "approval": "True or False, a reason to deny it, or Approve(parameters=...)",
            "question": "a string",
            "result": "the call's value, or a GadgetError",
        }
        raise UsageError(f"The {to} {invocation_id!r} is answered with {wanted[to]}; got {given!r}.")
