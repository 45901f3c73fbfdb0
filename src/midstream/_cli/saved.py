"""Chats on disk: one history file for each, in a folder for each working directory."""

import hashlib
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from midstream import Event, GadgetCall, History, HistoryError, Hook, Request, Run, UsageError
from midstream._cli.process import warn


def private_folder(*names: str) -> Path:
    """A folder under the user's data folder, made if need be, that nobody else can enter."""
    root = user_data_path("midstream")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    for name in names:
        root /= name
        root.mkdir(mode=0o700, exist_ok=True)
    return root


class SavedChat(Hook):
    """Saves the history whenever a kill would otherwise lose a step, or the fact that something was done."""

    def __init__(self) -> None:
        self.history = History()
        self._key = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:16]
        self._file: Path | None = None
        self._version = 0
        self._warned = False

    def resume(self) -> None:
        files = (user_data_path("midstream") / "chats" / self._key).glob("*.json")
        self._file = max(files, key=_version, default=None)
        if self._file is None:
            raise UsageError("This folder has no chat to continue. Start one without --continue.")
        self._version = _version(self._file)
        try:
            self.history = History.from_json(self._file.read_bytes())
        except HistoryError as error:
            cause = str(error).partition(" Pass exactly")[0]
            raise HistoryError(f"{self._file}: {cause} Start a new chat without --continue.") from None

    def around(self, work: Run[Any] | Request | GadgetCall) -> nullcontext[None]:
        if isinstance(work, Run):
            self._run, self._begun = work, False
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
        self.history, self._begun = self._run.result.history, True
        try:
            self._write(self.history.to_json().encode())
        except OSError as error:
            if not self._warned:
                warn(f"This chat is not being saved: {error}")
            self._warned = True

    def _write(self, data: bytes) -> None:
        folder = private_folder("chats", self._key)
        # If another process has gone on with the same chat, each keeps its own branch.
        if self._file is None or _version(self._file) != self._version:
            self._file = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.json"
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".part")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(self._file)
        finally:
            Path(draft).unlink(missing_ok=True)
        self._version = _version(self._file)


def _version(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0
