"""A request as the turns of a chat."""

from __future__ import annotations

from itertools import groupby

from midstream._core.errors import UsageError
from midstream._core.messages import Image, Text
from midstream._core.model import Request
from midstream._models.local.lessons import lessons

_ROLE = (
    "You are an expert in calling functions, named gadgets. Make the calls that the request needs, "
    "with every value that it gives. If none of the gadgets can be used, answer without them."
)


def chat_turns(request: Request) -> list[dict[str, str]]:
    turns = [("system", request.system)] if request.system else []
    label = ""
    if request.gadgets and request.markers:
        # The gadgets stand next to the request, as they do in the lessons.
        turns = [("system", _ROLE), *lessons(request.markers), ("user", request.system)]
        label = "Request: "
    for message in request.messages:
        if any(isinstance(part, Image) for part in message.parts):
            raise UsageError(
                "The embedded engine cannot see images. Leave them out, or use a provider's model."
            )
        text = "\n\n".join(part.text for part in message.parts if isinstance(part, Text))
        turns.append(
            ("assistant", text.rstrip("\n")) if message.role == "assistant" else ("user", label + text)
        )
        label = ""
    # Many chat templates insist that the roles take turns.
    return [
        {"role": role, "content": "\n\n".join(text for _, text in run)}
        for role, run in groupby(turns, key=lambda turn: turn[0])
    ]
