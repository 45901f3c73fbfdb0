"""A worker's server, which is spoken to through the Chat wire, and the prompts that it keeps on disk."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from midstream._core.errors import ContextTooLongError
from midstream._core.messages import prompt_message
from midstream._core.model import Delta, Request
from midstream._core.usage import Usage
from midstream._models import chat
from midstream._models.families import Family
from midstream._models.hosts import Host, Target
from midstream._models.local.progress import Stage
from midstream._models.transport import loopback_model

_TARGET = Target("local", Host("local"), Family(), "chat:local")
_SHORTEST_KEPT = 400  # characters
_MOST_KEPT_BYTES = 2_000_000_000
_MOST_KEPT_BY_A_PROCESS = 8  # a program whose prompts never repeat must not write one for each


@dataclass
class Server:
    """As its worker reports it."""

    url: str
    key: str = field(repr=False)
    writes_calls: bool
    end_token: int | None
    kept: str  # how the path of each kept prompt begins, or empty if none can be kept
    _starts: set[str] = field(default_factory=set)

    async def stream(self, request: Request, fixed: int) -> AsyncGenerator[Sequence[Delta], None]:
        """One reply. Its system prompt, its gadgets and its first `fixed` messages recur in other runs."""
        stage, just_read = Stage("Reading the prompt"), 0
        try:
            if self.kept and len(self._starts) < _MOST_KEPT_BY_A_PROCESS:
                # It has none of the conversation, so none of that is written to disk.
                messages = (*request.messages[:fixed], prompt_message("."))
                just_read = await self._recall(replace(request, messages=messages, max_tokens=1), stage)
            async with aclosing(self._deltas(request, stage)) as batches:
                async for batch in batches:
                    stage.finish()
                    yield [_uncached(one, just_read) if isinstance(one, Usage) else one for one in batch]
        except ContextTooLongError as error:
            size = re.search(r"size \((\d+) tokens", error.message)
            window = f"window of {int(size[1]):,} tokens" if size else "window"
            raise ContextTooLongError(
                f"The prompt does not fit the model's {window}. Shorten it, or use a larger window."
            ) from None
        finally:
            stage.finish()

    def _deltas(self, request: Request, stage: Stage) -> AsyncGenerator[Sequence[Delta], None]:
        class Decoder(chat.Decoder):
            def feed(self, events: Iterable[Any], out: list[Delta]) -> None:
                for event in events:
                    if read := event.get("prompt_progress"):
                        stage.done, stage.total = read["processed"], read["total"]
                    super().feed([event], out)

        wire = chat.WIRE._replace(decoder=Decoder)
        return loopback_model("The embedded engine", f"{self.url}/v1", self.key, wire).stream(request)

    async def _recall(self, start: Request, stage: Stage) -> int:
        """Load the start of a prompt from disk, or else read and save it. Gives the tokens that were read."""
        prompt = (await self._post("apply-template", chat.encode(start, _TARGET).body)).get("prompt", "")
        if len(prompt) < _SHORTEST_KEPT or prompt in self._starts:
            return 0
        self._starts.add(prompt)
        path = Path(self.kept + hashlib.sha256(prompt.encode()).hexdigest()[:24])
        with suppress(OSError):
            os.utime(path)
            # A load overwrites the prompt that the server holds. Another request makes it put that aside.
            await self._post("completion", to_json({"prompt": ".", "n_predict": 1}))
            if "n_restored" in await self._post("slots/0?action=restore", to_json({"filename": path.name})):
                return 0
        usage, partial = Usage(), path.with_name(secrets.token_hex())
        async for batch in self._deltas(start, stage):
            usage = next((one for one in batch if isinstance(one, Usage)), usage)
        saved = await self._post("slots/0?action=save", to_json({"filename": partial.name}))
        with suppress(OSError):
            # Another run may have got in before the save, and a full disk cuts it short.
            if (saved.get("n_saved"), saved.get("n_written")) == (usage.input_tokens, partial.stat().st_size):
                partial.replace(path)
            partial.unlink(missing_ok=True)
            _prune(path.parent)
        return usage.input_tokens - usage.cached_input_tokens

    async def _post(self, path: str, body: bytes) -> dict[str, Any]:
        """Empty if the server has gone, which the request that follows then reports."""
        from aiohttp import ClientError

        from midstream._models.connections import post

        headers = {"authorization": f"Bearer {self.key}", "connection": "close"}
        with suppress(ClientError, OSError, ValueError):
            async with await post(f"{self.url}/{path}", body, headers, None) as response:
                return dict(await response.json())
        return {}


def _uncached(usage: Usage, tokens: int) -> Usage:
    """The server counts as reused what was read for this very reply, in order to be saved."""
    return replace(usage, cached_input_tokens=max(0, usage.cached_input_tokens - tokens))


def _prune(folder: Path) -> None:
    size = 0
    for file in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
        if (size := size + file.stat().st_size) > _MOST_KEPT_BYTES:
            file.unlink()
