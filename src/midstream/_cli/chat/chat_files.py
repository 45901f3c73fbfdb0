"""Chats that earlier releases saved, one JSON file each. One that is used is copied into the store."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from midstream import Conversation, History, HistoryError
from midstream._cli.display.recap import typed


class ChatFile:
    """`TIME-ID.json` is the transcript as a history. It may also have `model` and `context`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.id = path.stem.rpartition("-")[2]
        self.updated = datetime.fromtimestamp(path.stat().st_mtime, UTC)

    def glimpse(self) -> tuple[str, str | None]:
        """How it began, and its model."""
        try:
            transcript, _, model = self._read()
        except HistoryError:
            return "(damaged)", None
        return "".join(map(typed, transcript.messages[:1])), model

    async def copy_to(self, conversation: Conversation, *, title: str) -> None:
        transcript, history, model = self._read()
        await conversation._import(history, transcript.messages, self.updated)
        await conversation._set_notes(model=model, title=title)

    def delete(self) -> None:
        self._path.unlink()

    def _read(self) -> tuple[History, History, str | None]:
        try:
            transcript = history = History.from_json(data := self._path.read_bytes())
            extras = json.loads(data)
            if extras.get("context"):
                history = History.from_json(json.dumps(extras["context"]))
        except (HistoryError, OSError) as error:
            cause = str(error).partition(" Pass exactly")[0]
            raise HistoryError(f"{self._path}: {cause} Start a new chat instead.") from None
        return transcript, history, str(extras.get("model") or "") or None


def chat_files(folder: Path) -> list[ChatFile]:
    """The latest first."""
    files = []
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError):
            files.append(ChatFile(path))
    return sorted(files, key=lambda file: file.updated, reverse=True)
