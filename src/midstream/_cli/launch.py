"""From the flags of `agent` and `complete` to one run, or to a chat."""

import asyncio
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from midstream import UsageError
from midstream._cli.chat.session import Session
from midstream._cli.process.lifecycle import Code, warn
from midstream._cli.settings import load_image, load_schema, load_settings
from midstream._cli.text import read_stream
from midstream._gadget.invocation import call_unblocked

_QUIET_SECONDS = 3


async def launch(flags: Mapping[str, Any], *, with_gadgets: bool) -> Code:
    settings = load_settings(flags)
    images = [load_image(name) for name in flags["images"] or ()]
    schema = None if flags["schema"] is None else load_schema(flags["schema"])
    async with AsyncExitStack() as stack:
        session = Session(settings, schema, stack)
        session.enclosed += images
        if resumes := flags["latest"] or flags["chat"] is not None:
            saved = await session.chats.find(flags["chat"], with_completions=not with_gadgets)
            if saved is None:
                raise UsageError(
                    "This folder has no chat to continue. Start one, or see `midstream chats list`."
                )
            session.saved = saved
        words = " ".join(flags["words"] or ())
        text = "\n\n".join(part for part in (await _piped(), words) if part.strip())
        is_chat = with_gadgets and session.screen.can_ask and not (flags["words"] or settings.as_json)
        if not (text or is_chat or resumes):
            raise UsageError("The prompt is empty. Give it as an argument, or pipe it in.")

        if with_gadgets:
            await session.equip(is_chat=is_chat)
        await session.use(flags["model"] or session.saved.model)
        if resumes and not (flags["model"] or session.saved.model):
            warn(f"This chat does not record its model, so it goes on with {session.agent.model}.")
        if is_chat:
            from midstream._cli.chat.loop import Chat

            return await Chat(session, flags["model"]).converse()
        try:
            return await session.turn([text] if text else [], words or text)
        finally:
            for line in (*session.keyboard.waiting, session.keyboard.draft):
                if line not in ("", "/exit"):
                    warn(f"The run ended before this was sent: {line}")


async def _piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""

    def read() -> str:
        # Not sys.stdin's own buffer, whose lock Python takes at exit.
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            return read_stream(stream, "The piped input").rstrip("\n")

    hint = "Waiting for the piped input to end. If there is none, add </dev/null."
    reminder = asyncio.get_running_loop().call_later(_QUIET_SECONDS, warn, hint)
    try:
        return str(await call_unblocked(read))  # Ctrl-C does not wait for its thread
    finally:
        reminder.cancel()
