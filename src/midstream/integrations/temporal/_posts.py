"""The answers and messages that clients have posted to a run."""

from __future__ import annotations

import json
from typing import Any
from uuid import uuid4

from midstream._core.encoding import plain
from midstream._core.events import WAIT_OF_REQUEST, OpenRequest
from midstream._core.messages import Message
from midstream._engine.state.answers import Answer
from midstream._engine.state.encoding import Json, reader_of
from midstream._engine.state.state import State
from midstream.integrations.temporal._records import check_payload
from midstream.integrations.temporal._signals import Post

ANSWERS = "answer/"
MESSAGES = "sent/"


class Posts:
    def __init__(self) -> None:
        self.values: Json = {}  # a message is None once it is in the log

    def add(self, post: Post) -> None:
        self.values.setdefault(post.key, post.value)

    def messages(self) -> dict[str, Message]:
        """Those that the log lacks, oldest first."""
        waiting = {key: sent for key, sent in self.values.items() if sent and key.startswith(MESSAGES)}
        return {
            key: reader_of(Message)(waiting[key][1]) for key in sorted(waiting, key=lambda k: waiting[k][0])
        }

    def key_of(self, request: OpenRequest, state: State) -> str:
        """A question or a result that first needed approval has a second key."""
        key = step_prefix(state) + request.invocation_id
        first = self.values.get(key)
        was_approved = first is True or (isinstance(first, dict) and first["to"] == "approval")
        return f"{key}?" if was_approved and request.type != "approval_required" else key

    def answer_to(self, request: OpenRequest, state: State) -> Answer | None:
        value = self.values.get(self.key_of(request, state))
        if value is None:
            return None
        given = reader_of(Answer)(value) if isinstance(value, dict) else value
        return Answer.of(WAIT_OF_REQUEST[request.type], request.invocation_id, given)

    def still_needed(self, state: State) -> Json:
        kept = step_prefix(state), MESSAGES
        return {
            key: value for key, value in self.values.items() if value is not None and key.startswith(kept)
        }


def step_prefix(state: State) -> str:
    """Keys name their step, by how many came before it."""
    is_counted = state.step is not None and state.step.reported is not None
    return f"{ANSWERS}{state.totals.steps - is_counted}/"


def answer_post(key: str, answer: Answer) -> Post:
    """A bare decision or a question's answer is posted as it is, for Temporal's own tools to show."""
    value: Any = plain(answer, "log")
    if answer.to == "question":
        value = answer.text
    elif answer == Answer("approval", answer.ok):
        value = answer.ok
    check_payload("The answer", _size(value), "Store it elsewhere, and answer with its address.")
    return Post(key, value)


def message_post(message: Message) -> Post:
    value = plain(message, "log")
    check_payload("The message", _size(value))
    return Post(f"{MESSAGES}{uuid4()}", value)


def _size(value: Any) -> int:
    return len(json.dumps(value))  # as Temporal writes it, in ASCII
