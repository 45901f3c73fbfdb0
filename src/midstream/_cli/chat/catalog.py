"""`midstream chats list`, `export` and `delete`."""

import json
import sys
from contextlib import aclosing

from midstream import History, UsageError
from midstream._cli.chat.saved import Chats
from midstream._cli.display.screen import Screen
from midstream._cli.display.tables import columns
from midstream._cli.process.lifecycle import Code, warn
from midstream._cli.text import visible_json


async def list_chats(*, as_json: bool) -> Code:
    async with aclosing(Chats()) as chats:
        listed = [chat async for chat in chats.listed()]
    if as_json:
        for chat in listed:
            command = "complete" if chat.is_completion else "agent"
            fields = {"id": chat.id, "updated": chat.updated.isoformat(), "title": chat.title}
            print(json.dumps({**fields, "model": chat.model, "command": command}))
    elif listed:
        Screen(sys.stdout, live=False).print(columns(chat.row() for chat in listed))
    else:
        warn("This folder has no chats.")
    return Code.DONE


async def export_chat(id: str | None) -> Code:
    async with aclosing(Chats()) as chats:
        chat = await chats.find(id, with_completions=False)
        if chat is None:
            raise UsageError("This folder has no chat to export.")
        text = History(tuple(await chat.transcript())).to_json()
    print(visible_json(text))
    return Code.DONE


async def delete_chat(id: str) -> Code:
    async with aclosing(Chats()) as chats:
        await chats.delete(id)
    return Code.DONE
