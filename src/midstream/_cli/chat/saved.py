"""This folder's chats. All folders share one SQLite store, in which each is an owner."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from midstream import Agent, Conversation, Hook, Message, Request, Run, Store, StoreError, UsageError
from midstream._cli.chat.chat_files import ChatFile, chat_files
from midstream._cli.chat.mentions import Part
from midstream._cli.folders import data_folder, private_folder
from midstream._cli.process.lifecycle import warn
from midstream._cli.text import key_of, one_line


class Listed(NamedTuple):
    id: str
    updated: datetime
    title: str
    model: str | None
    is_completion: bool  # only `midstream complete` has had it
    file: ChatFile | None = None  # if it is not in the store yet

    def row(self) -> tuple[str, str, str]:
        kind = "(complete) " if self.is_completion else ""
        return self.id, self.updated.astimezone().strftime("%b %d %H:%M"), kind + self.title


class Chats:
    """This folder's, unless they are those `of` an agent in a user's file, which the page serves."""

    def __init__(self, of: str | None = None) -> None:
        self.owner = key_of(of or Path.cwd())
        self._file = data_folder() / "chats.db"
        self.store = Store(self._file)

    async def aclose(self) -> None:
        self.store.close()

    def new(self) -> "SavedChat":
        return SavedChat(self, None)

    async def find(self, id: str | None, *, with_completions: bool = True) -> "SavedChat | None":
        """The chat of that id, or else the latest if there is one."""
        async for chat in self.listed():
            is_named = (
                id and chat.id == id.lower().removesuffix(".json").rpartition("-")[2]
            )  # or a file's name
            if is_named or (id is None and (with_completions or not chat.is_completion)):
                if chat.file:
                    private_folder()
                    await chat.file.copy_to(self.conversation(chat.id), title=chat.title)
                return SavedChat(self, self.conversation(chat.id), chat.model)
        if id is not None:
            raise UsageError(f"This folder has no chat {id!r}. `midstream chats list` shows its chats.")
        return None

    async def delete(self, id: str) -> None:
        """With the file that it may have been copied from, which would otherwise bring it back."""
        files = [file for file in self._files() if file.id == id.lower()]
        if not files:
            await self.find(id)
        await self.conversation(id.lower()).delete()
        for file in files:
            file.delete()

    def _files(self) -> list[ChatFile]:
        return chat_files(data_folder() / "chats" / self.owner)

    async def listed(self) -> AsyncGenerator[Listed, None]:
        """The latest first."""
        files = self._files()

        async def from_files(since: datetime | None) -> AsyncIterator[Listed]:
            while files and (since is None or files[0].updated > since):
                file = files.pop(0)
                if not self._file.exists() or await self.conversation(file.id).status() == "new":
                    start, model = file.glimpse()
                    yield Listed(file.id, file.updated, one_line(start), model, False, file)

        page = await self.store.conversations(self.owner) if self._file.exists() else []
        while page:
            for chat in page:
                assert chat.updated
                async for older in from_files(chat.updated):
                    yield older
                notes = await chat._notes()
                title = notes.get("title") or one_line(chat.title or "")
                yield Listed(chat.id, chat.updated, title, notes.get("model"), bool(notes.get("completion")))
            page = await self.store.conversations(self.owner, before=page[-1])
        async for older in from_files(None):
            yield older

    def conversation(self, id: str) -> Conversation:
        return self.store.conversation(id, owner=self.owner)

    async def unused(self) -> Conversation:
        """If the store cannot be opened, one in memory: an answer is worth more than its record."""
        conversation = self.conversation(os.urandom(4).hex())
        try:
            private_folder()
            return conversation if await conversation.status() == "new" else await self.unused()
        except (OSError, StoreError) as error:
            warn(f"This chat is not being saved: {error}")
            return Store().conversation(conversation.id)


class SavedChat:
    """A new one has no id until `claim`."""

    def __init__(self, chats: Chats, conversation: Conversation | None, model: str | None = None) -> None:
        self.model = model
        self._chats, self._conversation = chats, conversation

    @property
    def id(self) -> str:
        return self._conversation.id if self._conversation else ""

    async def transcript(self) -> list[Message]:
        return await self._conversation.transcript() if self._conversation else []

    async def add_note(self, note: str) -> None:
        """Keep words for the model until the next message, whichever process sends that."""
        if self._conversation and note:
            await self._conversation._set_notes(
                unsent=(await self._conversation._notes()).get("unsent", "") + note
            )

    async def compact(self, agent: Agent) -> float:
        """The share of the history that is left."""
        if not self._conversation:
            return 1
        before = len((await self._conversation.history()).to_json())
        return len((await agent.compact(conversation=self._conversation)).to_json()) / before

    async def claim(self) -> None:
        """Call this before each run. A chat that another process is running goes on here as a copy."""
        if self._conversation is None:
            self._conversation = await self._chats.unused()
        elif await self._conversation.status() == "running":
            copy = await self._conversation.fork((await self._chats.unused()).id)
            warn(f"The chat {self.id} is running elsewhere, so this goes on as a copy, {copy.id}.")
            self._conversation = copy

    async def run(
        self, agent: Agent, prompt: list[Part], typed: str, output: Any, *, is_completion: bool
    ) -> Run[Any]:
        assert self._conversation
        notes = await self._conversation._notes()
        is_new = await self._conversation.status() == "new"
        changes = {
            "model": str(agent.model),
            "title": one_line(typed) if is_new else notes.get("title"),
            "completion": (is_completion and (is_new or notes.get("completion"))) or None,
            "unsent": None,
        }
        if notes.get("unsent"):
            prompt = [notes["unsent"], *prompt]
        agent = agent.with_options(hooks=[*agent.hooks, NoteTaker(self._conversation, changes)])
        return agent.run(prompt or None, conversation=self._conversation, output=output)


class NoteTaker(Hook):
    """Only once the run has begun, so that one with a wrong model's name leaves the chat as it was."""

    def __init__(self, conversation: Conversation, changes: dict[str, Any]) -> None:
        self._conversation, self._changes = conversation, changes

    async def before_request(self, request: Request) -> None:
        if changes := self._changes:
            self._changes = {}
            await self._conversation._set_notes(**changes)
