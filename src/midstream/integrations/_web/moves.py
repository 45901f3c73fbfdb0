"""What a request asks of a conversation, given what the store knows of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from midstream import History, Message, UsageError
from midstream._core.history import Wait
from midstream.integrations._web.ask import Ask, UserTurn, Withdrawal, history_of, message_of, value_of
from midstream.integrations._web.items import Request, Said
from midstream.integrations._web.log import Log
from midstream.integrations._web.view import View

MOST_MESSAGES_WAITING = 20


class Move(NamedTuple):
    """A run to start. With nothing given, it goes on from where the conversation stands."""

    messages: Sequence[Message] = ()
    answers: Mapping[str, object] = {}  # by invocation id
    history: History | None = None  # for a conversation that the store does not have
    back_to: int | None = None  # how many of the user's messages stay, if later turns are taken back


class Rules(NamedTuple):
    """Where the protocols differ."""

    # Every request on a paused thread must answer all its interrupts. Otherwise a new message denies them.
    interrupts_block: bool
    # A client that reads a conversation has seen how its run ended. Otherwise it asks for the stream too.
    reading_rejoins: bool
    # The requests that a client answers with a call's result.
    page_gives: Collection[Wait]


def next_move(ask: Ask, log: Log, view: View, rules: Rules) -> Move | None:
    """None if there is only a run to follow. Raises `UsageError` for a request that cannot be met."""
    if ask.follows:
        return Move() if log.status == "unfinished" and not view.is_running else None
    given = ask.answers()
    if log.status == "new":
        return _first_move(ask, given, rules)
    if not given and _has_missed_reply(ask, log, view):
        return None
    new, back_to = _new_turns(ask, log, view, has_answers=bool(given))
    answers, repeated = _answers(ask, given, log, view, rules, moves_on=bool(new))
    unanswered = [r.id for r in view.pending if r.wait != "result" and r.id not in given]
    if rules.interrupts_block and unanswered and (new or answers or not given):
        raise UsageError(
            f"Answer or cancel all of the thread's open interrupts in resume: {', '.join(unanswered)}."
        )
    if len(new) > MOST_MESSAGES_WAITING:
        raise UsageError(f"A request can have up to {MOST_MESSAGES_WAITING} new messages.")
    messages = [message_of(turn, view.allowance.attachments) for turn in new]
    if back_to is not None:
        return Move(messages, back_to=back_to)
    if messages or answers:
        return Move(messages, answers)
    if view.is_running or log.status == "paused":
        return None
    ending = view.turn.stop_reason
    if given:  # the same answers again go on only after the failure of the run that they began
        return Move() if ending == "error" and all(r.call.turn.id == view.turn.id for r in repeated) else None
    return None if ending == "done" else Move()


def _first_move(ask: Ask, given: Mapping[str, object], rules: Rules) -> Move:
    last = ask.turns[-1] if ask.turns else None
    answered = [id for id, answer in given.items() if not isinstance(answer, Withdrawal)]
    if answered and (rules.interrupts_block or not isinstance(last, UserTurn)):
        raise _gone(answered[0])
    if isinstance(last, UserTurn):
        earlier = history_of(ask.turns[:-1])
        return Move([message_of(last, {})], history=earlier if earlier.messages else None)
    history = history_of(ask.turns)
    if not any(message.role == "user" for message in history.messages):
        raise UsageError("There is no message from the user to answer.")
    return Move(history=history)


def _has_missed_reply(ask: Ask, log: Log, view: View) -> bool:
    """A client that lost its stream and sends its message again wants the reply, not a second run."""
    again, prompt = ask.turns[-1] if ask.turns else None, view.turn.prompt
    if not (log.was_left and view.turn.stop_reason in ("done", "paused")) or ask.regenerates:
        return False
    return isinstance(again, UserTurn) and bool(prompt and again.id == prompt.id and _reads_as(again, prompt))


def _new_turns(ask: Ask, log: Log, view: View, *, has_answers: bool) -> tuple[list[UserTurn], int | None]:
    """The user's messages to answer, and the place of the first that they replace."""
    said = view.said()
    places = {one.id: place for place, one in enumerate(said)}
    known = {*places, *(message.id for message in log.waiting)}
    new: list[UserTurn] = []
    for turn in reversed(ask.turns):
        if not isinstance(turn, UserTurn) or turn.id in known:
            break
        new.append(turn)
    if new:
        return new[::-1], _first_omitted(ask, view, said) if ask.edits else None
    if not (ask.turns and isinstance(again := ask.turns[-1], UserTurn) and again.id in places):
        return [], None
    place = places[again.id]
    is_under_way = view.is_running and view.turn.prompt not in said[place + 1 :]
    if _reads_as(again, said[place]) and not ask.regenerates and (has_answers or is_under_way):
        return [], None
    return [again], place


def _first_omitted(ask: Ask, view: View, said: Sequence[Said]) -> int | None:
    """A client that sends only what is new omits nothing, and it may never have seen what steered a run."""
    held = {turn.id for turn in ask.turns if isinstance(turn, UserTurn)}
    kept = [place for place, one in enumerate(said) if one.id in held]
    if not kept or (held & view.dropped_ids) - {one.id for one in said}:  # it is still on an earlier branch
        return None
    prompts = {turn.prompt for turn in view.turns}
    return next((place for place in range(kept[-1] + 1, len(said)) if said[place] in prompts), None)


def _reads_as(turn: UserTurn, said: Said) -> bool:
    def gist(parts: Sequence[object]) -> tuple[str, int]:
        texts = [part for part in parts if isinstance(part, str)]
        return "".join(text.strip() for text in texts), len(parts) - len(texts)

    return gist(turn.content) == gist(said.parts)


def _answers(
    ask: Ask, given: Mapping[str, object], log: Log, view: View, rules: Rules, *, moves_on: bool
) -> tuple[dict[str, object], list[Request]]:
    """Those for open requests, and the requests whose earlier answers are given again."""
    answers: dict[str, object] = {}
    repeated = []
    for id, answer in given.items():
        request, value = view.requests.get(id), answer.value if isinstance(answer, Withdrawal) else answer
        if request and request in view.pending and request.wait != "result":
            answers[request.written.invocation_id] = value
        elif request and log.was_answered(request.written.invocation_id, value):
            repeated.append(request)
        elif (rules.interrupts_block or not moves_on) and not isinstance(answer, Withdrawal):
            raise _gone(id)
    for request in view.pending:
        if request.wait in rules.page_gives and (result := ask.results.get(request.call.id)) is not None:
            value = value_of(result)
            answers[request.written.invocation_id] = value if request.wait == "result" else str(value)
    return answers, repeated


def _gone(id: str) -> UsageError:
    return UsageError(
        f"The request {id[:80]!r} is not open: it was given another answer, was withdrawn, or is unknown. "
        "Read the conversation again, or cancel the request to go on without it."
    )
