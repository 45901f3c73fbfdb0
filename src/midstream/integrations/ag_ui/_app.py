"""`AgentApp`: the web server, in AG-UI."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

from midstream import Agent, Conversation, Store, UsageError
from midstream.integrations._serving import Authenticate
from midstream.integrations._web.ask import Ask
from midstream.integrations._web.http import Json
from midstream.integrations._web.log import Log
from midstream.integrations._web.moves import Rules
from midstream.integrations._web.server import Server
from midstream.integrations._web.view import View
from midstream.integrations.ag_ui._input import read_ask
from midstream.integrations.ag_ui._migration import migrate
from midstream.integrations.ag_ui._shapes import interrupts, messages, pending_calls, turn_summary
from midstream.integrations.ag_ui._stream import EventStream


class AgentApp(Server):
    """An ASGI app that runs an agent for each POST of an AG-UI `RunAgentInput`, and streams its events.

    Args:
        store: Keeps the conversations. Unless given, this process's memory.
        authenticate: Gets the request's ASGI scope. Returns a `Caller`, or None to refuse. Sync or async.
            Unless given, only this machine is answered. "anyone" answers all.
        output: The type of the answer, as for `Agent.run`.
        detached: A run goes on when its client has left.
        describe: Gets a call that needs approval. Returns JSON data to show with it, such as a diff.
        max_request_bytes: A larger body is refused.
        migrate_from: An earlier release's store, with `put` and `take`. A thread moves over when it is used.
    """

    logger = logging.getLogger("midstream.ag_ui")
    rules = Rules(interrupts_block=True, reading_rejoins=True, page_gives={"result"})

    def __init__(
        self,
        agent: Agent,
        *,
        store: Store | None = None,
        authenticate: Authenticate = None,
        output: Any = None,
        detached: bool = False,
        describe: Callable[..., object] | None = None,
        max_request_bytes: int = 10_000_000,
        migrate_from: Any = None,
    ) -> None:
        super().__init__(
            agent,
            store=store,
            authenticate=authenticate,
            output=output,
            detached=detached,
            describe=describe,
            max_request_bytes=max_request_bytes,
        )
        methods = (getattr(migrate_from, name, None) for name in ("put", "take"))
        if not (migrate_from is None or all(map(inspect.iscoroutinefunction, methods))):
            raise UsageError("migrate_from needs `async def put(key, value)` and `async def take(key)`.")
        if migrate_from is not None and store is None:
            raise UsageError('migrate_from needs a store that lasts, such as store=Store("chats.db").')
        self._migrate_from = migrate_from

    def read_ask(self, body: bytearray) -> Ask:
        return read_ask(body)

    def screen(self, ask: Ask, address: str) -> EventStream:
        return EventStream(ask.original, address)

    def contents(self, view: View, address: str) -> Json:
        return {
            "messages": messages(view, address),
            "turns": [turn_summary(turn, turn.totals()) for turn in view.turns],
            "interrupts": interrupts(view),
            "pendingToolCallIds": pending_calls(view),
        }

    def replay_from(self, ask: Ask, log: Log) -> int:
        return log.latest_run

    async def recover(self, chat: Conversation, ask: Ask) -> bool:
        return self._migrate_from is not None and await migrate(self._migrate_from, chat, ask)
