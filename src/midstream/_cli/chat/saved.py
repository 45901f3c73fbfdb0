"""Chats on disk: one history file for each, in a folder for each working directory."""

import hashlib
import json
import os
import textwrap
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from midstream import Event, GadgetCall, History, HistoryError, Hook, Request, Run, UsageError
from midstream._cli.process.lifecycle import warn
from midstream.gadgets._atomic import Draft

_CHATS_LISTED = 20


def private_folder(*names: str) -> Path:
    """A folder under the user's data folder, made if need be, that nobody else can enter."""
    root = user_data_path("midstream")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    for name in names:
        root /= name
        root.mkdir(mode=0o700, exist_ok=True)
    return root


def recent_chats() -> list[tuple[str, str, str]]:
    """For each of this folder's latest chats: its id, when it was last saved, and how it began."""
    rows = []
    for file in _files()[:_CHATS_LISTED]:
        try:
            chat = SavedChat.resumed(file.stem)
            start = next(
                (part.text for m in chat.transcript.messages for part in m.parts[-1:] if part.type == "text"),
                "",
            )
        except HistoryError:
            start = "(damaged)"
        when = time.strftime("%b %d %H:%M", time.localtime(file.stat().st_mtime))
        rows.append((_id(file), when, textwrap.shorten(start[:200], 60, placeholder="…")))
    return rows


class SavedChat(Hook):
    """Saves the chat whenever a kill would otherwise lose a step, or the fact that something was done.

    `transcript` is all that was said, and `history` what the model reads of it.
    """

    def __init__(self) -> None:
        self.transcript = self.history = History()
        self.model: str | None = None
        self._key = _folder_key()
        self._file: Path | None = None
        self._version = 0
        self._warned = False

    @classmethod
    def resumed(cls, id: str | None) -> "SavedChat":
        """This folder's chat of that id, or its latest."""
        file = next((f for f in _files() if id is None or id.lower() in (_id(f), f.stem, f.name)), None)
        if file is None and id is None:
            raise UsageError("This folder has no chat to continue. Start one without --continue.")
        if file is None:
            raise UsageError(f"This folder has no chat {id!r}. In a chat, /resume lists them.")
        chat = cls()
        chat._file, chat._version, data = file, _version(file), file.read_bytes()
        try:
            chat.transcript = chat.history = History.from_json(data)
            extras = json.loads(data)
            if extras.get("context"):
                chat.history = History.from_json(json.dumps(extras["context"]))
        except HistoryError as error:
            cause = str(error).partition(" Pass exactly")[0]
            raise HistoryError(f"{file}: {cause} Start a new chat instead.") from None
        chat.model = str(extras.get("model") or "") or None
        return chat

    def around(self, work: Run[Any] | Request | GadgetCall) -> nullcontext[None]:
        if isinstance(work, Run):
            self._run, self._earlier, self._begun = work, self.transcript.messages, False
            self._with_effects = {gadget.name for gadget in work.agent.gadgets if not gadget.idempotent}
        elif isinstance(work, Request) or work.gadget_name in self._with_effects:
            self._save()
        return nullcontext()

    def on_event(self, event: Event) -> None:
        had_effect = event.type == "gadget_result" and event.result.gadget_name in self._with_effects
        # A run that was refused before its first request leaves no chat to come back to.
        if had_effect or (event.type == "finish" and self._begun):
            self._save()

    def _save(self) -> None:
        result, self._begun = self._run.result, True
        self.keep(History((*self._earlier, *result.new_messages)), result.history)

    def keep(self, transcript: History, history: History) -> None:
        """The file is the transcript, in the history format, with two keys more."""
        self.transcript, self.history = transcript, history
        context = "null" if history.messages == transcript.messages else history.to_json()
        text = f'{transcript.to_json()[:-1]},"model":{json.dumps(self.model)},"context":{context}}}'
        try:
            folder = private_folder("chats", self._key)
            # If another process has gone on with the same chat, each keeps its own branch.
            if self._file is None or _version(self._file) != self._version:
                self._file = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.json"
            with closing(Draft(self._file, 0o600)) as draft:
                draft.fill(text.encode())
                draft.publish()
            self._version = _version(self._file)
        except OSError as error:
            if not self._warned:
                warn(f"This chat is not being saved: {error}")
            self._warned = True


def _folder_key() -> str:
    return hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:16]


def _files() -> list[Path]:
    """The latest first."""
    files = (user_data_path("midstream") / "chats" / _folder_key()).glob("*.json")
    return sorted(files, key=_version, reverse=True)


def _id(file: Path) -> str:
    return file.stem.rpartition("-")[2]


def _version(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0
