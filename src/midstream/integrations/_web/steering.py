"""A message for a run that is under way or paused. It counts once, however many workers are sent it."""

from __future__ import annotations

from functools import partial

from midstream import Conversation, LimitExceeded, Message, UsageError
from midstream._core.encoding import plain
from midstream._store import tables
from midstream._store.batches import encode
from midstream._store.database import Session
from midstream.integrations._serving import Refusal
from midstream.integrations._web.ask import UserTurn, message_of
from midstream.integrations._web.moves import MOST_MESSAGES_WAITING
from midstream.integrations._web.reader import Reader


async def steer(reader: Reader, chat: Conversation, turn: UserTurn) -> None:
    await chat._let_run_begin()
    while True:
        view, head, waiting = await reader.read(chat)
        if turn.id in {*(said.id for said in view.said()), *(message.id for message in waiting)}:
            return
        try:
            message = message_of(turn, view.allowance.attachments)
        except (UsageError, LimitExceeded) as error:
            raise Refusal(400, str(error)) from None
        if len(waiting) >= MOST_MESSAGES_WAITING:
            raise Refusal(429, f"{MOST_MESSAGES_WAITING} messages are waiting for this run. Send it later.")
        if not (head and head.can_be_steered):
            raise Refusal(409, "That conversation has no run. Send the message in an ordinary request.")
        if await chat._site.database.write(partial(_post, seen=head, message=message)):
            chat._site.watchers.nudge(head.key, holder=True)
            return


def _post(session: Session, seen: tables.Head, message: Message) -> bool:
    """False, with nothing posted, if another post or the run's end came first."""
    head = tables.head(session, tables.Name(seen.owner, seen.id), lock=True)
    if not (head and head.can_be_steered and (head.key, head.posts) == (seen.key, seen.posts)):
        return False
    tables.post(session, head, encode(plain(message, "log")))
    return True
