"""`ChatApp`: the web server, in the AI SDK's UI message stream."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote, unquote

from midstream import UsageError
from midstream.integrations._serving import Caller, Refusal, Scope
from midstream.integrations._web import http
from midstream.integrations._web.ask import Ask, Reply
from midstream.integrations._web.http import Json, Receive, Send
from midstream.integrations._web.log import LEFT, Log
from midstream.integrations._web.moves import Rules
from midstream.integrations._web.server import Server
from midstream.integrations._web.view import View
from midstream.integrations.ai_sdk._input import read_ask
from midstream.integrations.ai_sdk._parts import messages
from midstream.integrations.ai_sdk._stream import ChunkStream

_STREAM_PATH = re.compile(r"(?P<base>.*/)(?P<id>[^/]+)/stream")


class ChatApp(Server):
    """An ASGI app that `useChat` can be pointed at. Its options are those of `AgentApp`."""

    logger = logging.getLogger("midstream.ai_sdk")
    rules = Rules(interrupts_block=False, reading_rejoins=False, page_gives=("result", "question"))
    stream_headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    async def route(self, scope: Scope, receive: Receive, send: Send, caller: Caller) -> None:
        """Adds `GET .../ID/stream`, which `resumeStream` asks for."""
        path = (scope.get("raw_path") or b"").decode("latin-1") or quote(scope.get("path", ""))
        found = _STREAM_PATH.fullmatch(path)
        if not (found and scope["method"] == "GET"):
            await super().route(scope, receive, send, caller)
            return
        # It can take a run up, so a link or a picture on another site must not.
        if (
            http.header(scope, "sec-fetch-site") == "cross-site"
            and http.header(scope, "sec-fetch-mode") != "cors"
        ):
            raise Refusal(403, "Ask for a stream with fetch.")
        chat = self.chat(unquote(found["id"]), caller)
        has_missed_end = LEFT in await chat._notes() or http.header(scope, "last-event-id")
        status = await chat.status()
        if status in ("running", "unfinished") or (has_missed_end and status != "new"):
            await self.stream(
                Ask(chat.id, follows=True), caller, unquote(found["base"]), scope, receive, send
            )
        else:
            await http.send_bytes(send, 204)

    def read_ask(self, body: bytearray) -> Ask:
        return read_ask(body)

    def screen(self, ask: Ask, address: str) -> ChunkStream:
        return ChunkStream(address, continues=_continues(ask), held={turn.id for turn in ask.turns})

    def contents(self, view: View, address: str) -> Json:
        return {"messages": messages(view, address)}

    def replay_from(self, ask: Ask, log: Log) -> int:
        if not _continues(ask):
            return log.latest_turn
        return log.latest_run if ask.answers() else len(log.records)

    def check_replay(self, ask: Ask, view: View) -> None:
        if _continues(ask) and (ask.turns[-1].id != view.turn.id or (view.is_running and not ask.answers())):
            raise UsageError("The conversation has gone on. Read it again, and call resumeStream().")


def _continues(ask: Ask) -> bool:
    """Whether the client will add the stream to a message that it has."""
    return bool(ask.turns) and isinstance(ask.turns[-1], Reply) and not ask.follows
