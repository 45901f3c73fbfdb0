"""The routes. A subclass is an encoding: it reads requests, and writes streams and conversations."""

from __future__ import annotations

import asyncio
import json
import logging
from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar
from urllib.parse import parse_qsl, quote

from pydantic_core import to_jsonable_python

from midstream import (
    Agent,
    Conversation,
    Document,
    GadgetCall,
    Store,
    StoreError,
    UsageError,
)
from midstream._core.awaiting import awaited
from midstream._core.checks import check_function, check_kind, check_number
from midstream._core.media import split_data_url
from midstream._gadget.invocation import with_deps
from midstream.integrations._serving import (
    HIDDEN,
    Authenticate,
    Caller,
    Refusal,
    Scope,
    check_authenticate,
    identify,
)
from midstream.integrations._web import http
from midstream.integrations._web.ask import Ask, UserTurn
from midstream.integrations._web.exchange import Exchange
from midstream.integrations._web.frames import Cut
from midstream.integrations._web.http import Json, Receive, Send
from midstream.integrations._web.log import LEFT, Log
from midstream.integrations._web.moves import Rules
from midstream.integrations._web.reader import Reader
from midstream.integrations._web.runs import Runs
from midstream.integrations._web.screen import Screen
from midstream.integrations._web.steering import steer
from midstream.integrations._web.view import View

_LISTED, _MOST_LISTED = 50, 1_000


class Server(ABC):
    logger: ClassVar[logging.Logger]
    rules: ClassVar[Rules]
    stream_headers: ClassVar[Mapping[str, str]] = {}
    _shows_errors = False  # for a server whose one user is its owner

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
    ) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"{type(self).__name__} serves an Agent; got {type(agent).__name__}.")
        if not isinstance(store, Store | None):
            raise UsageError(
                f'store must be a Store, such as Store("chats.db"); got {type(store).__name__}. '
                "Give AgentApp an earlier release's store, with put and take, as migrate_from."
            )
        check_authenticate(authenticate)
        check_kind("detached", detached, bool, "True or False")
        check_function("describe", describe)
        check_number("max_request_bytes", max_request_bytes, whole=True, optional=False)
        self.agent = agent
        self.detached = detached
        self.runs = Runs(output, self.logger, detached=detached, forgets=store is None)
        self.reader = Reader(shows_errors=self._shows_errors)
        self._store = store or Store()
        self._authenticate = authenticate
        self._describe = describe
        self._max_request_bytes = max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await self.aclose()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "http":
            try:
                await self.route(scope, receive, send, await identify(scope, self._authenticate))
            except Refusal as refusal:
                await http.send_json(send, refusal.status, {"error": str(refusal)})
            except StoreError:
                self.logger.exception("The store failed")
                await http.send_json(send, 503, {"error": HIDDEN})

    async def aclose(self) -> None:
        """Let the replies and calls under way finish, for up to 10 s. Any worker can then go on with them."""
        await self.runs.aclose()

    @abstractmethod
    def read_ask(self, body: bytearray) -> Ask: ...

    @abstractmethod
    def screen(self, ask: Ask, address: str) -> Screen:
        """`address` is the conversation's URL."""

    @abstractmethod
    def contents(self, view: View, address: str) -> Json:
        """A conversation's messages, and whatever else a page needs to show it. It is called in a thread."""

    @abstractmethod
    def replay_from(self, ask: Ask, log: Log) -> int:
        """The index of the first record for a request that starts nothing."""

    def check_replay(self, ask: Ask, view: View) -> None:  # noqa: B027
        """Raise `UsageError` if this client could not make sense of a replay."""

    async def recover(self, chat: Conversation, ask: Ask) -> bool:
        """Bring in a conversation that the store does not have. Gives whether there was one."""
        return False

    async def add_details(self, view: View, caller: Caller) -> None:
        for request in view.pending if self._describe else ():
            if request.wait == "approval":
                request.detail = await self._detail(request.written, caller)

    async def route(self, scope: Scope, receive: Receive, send: Send, caller: Caller) -> None:
        method, query = (
            scope["method"],
            dict(parse_qsl(scope.get("query_string", b"").decode("latin-1"), True)),
        )
        if method == "POST":
            ask = self.read_ask(await http.read_body(scope, receive, self._max_request_bytes))
            if ask.cancels:
                await http.send_json(send, 202, await self._cancel(self.chat(ask.thread, caller)))
            elif ask.steers:
                await http.send_json(send, 202, await self._steer(self.chat(ask.thread, caller), ask))
            else:
                await self.stream(ask, caller, scope.get("path", ""), scope, receive, send)
        elif method == "GET" and "id" not in query:
            await http.send_json(send, 200, await self._list(caller, query))
        elif method == "GET" and "media" in query:
            await self._send_media(self.chat(query["id"], caller), query["media"], send)
        elif method == "GET":
            await http.send_json(send, 200, await self._read(query["id"], caller, scope.get("path", "")))
        elif method == "DELETE" and "id" in query:
            await (chat := self.chat(query["id"], caller)).delete()
            self.reader.take(chat)
            await http.send_bytes(send, 204)
        else:
            raise Refusal(405, "POST a message, GET the conversations, or GET or DELETE one with ?id=.")

    def chat(self, id: str, caller: Caller) -> Conversation:
        owner = _owner(caller)
        try:
            return self._store.conversation(id, owner=owner)
        except UsageError as error:
            raise Refusal(400, str(error)) from None

    async def stream(
        self, ask: Ask, caller: Caller, path: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        exchange = Exchange(self, self.chat(ask.thread, caller), ask, caller, _address(path, ask.thread))
        cut = Cut.of(http.header(scope, "last-event-id")) if ask.follows else None
        await http.send_events(partial(exchange.answer, cut), receive, send, self.stream_headers)

    async def _cancel(self, chat: Conversation) -> Json:
        if await chat.status() in ("new", "idle"):
            raise Refusal(409, "That conversation has no run.")
        await chat.cancel()
        return {"status": await chat.status()}

    async def _steer(self, chat: Conversation, ask: Ask) -> Json:
        if not (ask.turns and isinstance(turn := ask.turns[-1], UserTurn)):
            raise Refusal(400, "To steer a run, end the messages with one from the user.")
        await steer(self.reader, chat, turn)
        return {"messageId": turn.id}

    async def _list(self, caller: Caller, query: Mapping[str, str]) -> Json:
        if self._authenticate == "anyone":
            raise Refusal(403, "Callers cannot be told apart here, so conversations are not listed.")
        given = query.get("limit", str(_LISTED))
        if not (given.isascii() and given.isdigit() and len(given) < 9 and 0 < int(given) <= _MOST_LISTED):
            raise Refusal(400, f"limit is a whole number from 1 to {_MOST_LISTED:,}.")
        limit, owner = int(given), _owner(caller)
        before = self.chat(query["before"], caller) if "before" in query else None
        found: list[Conversation] = []
        size = limit if owner else _MOST_LISTED  # with no owner, the store lists those of every owner
        while len(found) < limit and (page := await self._store.conversations(owner, None, size, before)):
            found, before = found + [chat for chat in page if chat.owner == owner], page[-1]
        return {"conversations": [_listed(chat._listed) for chat in found[:limit]]}

    async def _read(self, id: str, caller: Caller, path: str) -> Json:
        view, head, waiting = await self.reader.read(chat := self.chat(id, caller))
        if not head or head.status == "new":
            raise Refusal(404, "You have no such conversation.")
        if (
            self.rules.reading_rejoins
            and head.status in ("idle", "paused")
            and LEFT in json.loads(head.notes)
        ):
            await chat._set_notes(**{LEFT: None})
        view.show_waiting(waiting)
        await self.add_details(view, caller)
        return _listed(head) | await asyncio.to_thread(self.contents, view, _address(path, id))

    async def _send_media(self, chat: Conversation, id: str, send: Send) -> None:
        view, _, _ = await self.reader.read(chat)
        attachment = view.allowance.attachments.get(id)
        if not attachment or attachment.is_inline:
            raise Refusal(404, "The conversation has no such attachment.")
        media_type, data = split_data_url(attachment.media.url)
        headers = {"content-type": media_type}
        if isinstance(attachment.media, Document):
            headers["content-disposition"] = (
                f"inline; filename*=UTF-8''{quote(attachment.media.name, safe='')}"
            )
        else:  # an SVG can hold a script
            headers["content-security-policy"] = "sandbox; default-src 'none'; style-src 'unsafe-inline'"
        try:
            body = await asyncio.to_thread(b64decode, data)
        except ValueError:
            raise Refusal(422, "The attachment is not in base64.") from None
        await http.send_bytes(send, 200, body, headers)

    async def _detail(self, call: GadgetCall, caller: Caller) -> Any:
        assert self._describe
        try:
            detail = await awaited(with_deps(self._describe, caller.deps)(call))
            return to_jsonable_python(detail, inf_nan_mode="null")
        except Exception:  # the request can be answered without it
            self.logger.exception("describe failed for a call of %s", call.gadget_name)
            return None


def _owner(caller: Caller) -> str | None:
    id: object = caller.id
    if id is None:  # every such caller would share the same conversations
        raise UsageError("authenticate returned a Caller whose id is None. To refuse a request, return None.")
    return str(id) or None


def _address(path: str, id: str) -> str:
    """With no host, which a proxy may have changed. Two slashes would begin one."""
    return f"/{quote(path.lstrip('/'))}?id={quote(id, safe='')}"


def _listed(head: Any) -> Json:
    return {"id": head.id, "title": head.title, "updated": head.updated // 1_000, "status": head.status}
