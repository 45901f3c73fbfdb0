"""Replace a file all at once, or not at all."""

import asyncio
import os
import stat
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from midstream.gadgets._text import check_not_a_store, check_regular, read_bytes

_LOCK_TRIES = 2_000
_LOCK_SECONDS = 0.005


class Snapshot(NamedTuple):
    """A file as it was found: with no status if absent, and no data if too large or unreadable."""

    status: os.stat_result | None = None
    data: bytes | None = None

    @property
    def version(self) -> int:
        """Goes by the content where it can: two writes in one tick of the clock can leave the same status."""
        if self.data is None and self.status:
            return hash((self.status.st_ino, self.status.st_size, self.status.st_mtime_ns))
        return hash(self.data)


def snapshot(path: Path) -> Snapshot:
    """Raises `OSError` if the file may not be replaced."""
    check_not_a_store(path)
    try:
        status = path.stat()
    except FileNotFoundError:
        return Snapshot()
    check_regular(status.st_mode)
    # A rename would go through, since it asks only the folder's permission.
    if not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    with suppress(OSError):
        return Snapshot(status, read_bytes(path))
    return Snapshot(status)


class Draft:
    """The next content of a file.

    Where the system allows, it has no name until it is published, so a killed process leaves nothing.
    """

    def __init__(self, path: Path, mode: int) -> None:
        self._path, self._name = path, path.with_name(f".midstream-{os.urandom(8).hex()}.tmp")
        self.file = os.fdopen(self._create(mode), "wb")

    def _create(self, mode: int) -> int:
        if sys.platform == "linux" and Path("/proc/self/fd").exists():
            with suppress(OSError):
                return os.open(self._path.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        return os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0), mode)

    def fill(self, data: bytes) -> None:
        self.file.write(data)
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        if self._name.exists():
            self.file.close()  # Windows renames no open file.
        else:  # Given a descriptor, which it does not need, `link` follows the link in /proc.
            os.link(f"/proc/self/fd/{self.file.fileno()}", self._name, src_dir_fd=self.file.fileno())
        self._name.replace(self._path)

    def close(self) -> None:
        try:
            self.file.close()
        finally:
            self._name.unlink(missing_ok=True)


async def write(path: Path, data: bytes, previous: Snapshot) -> None:
    """Put `data` in place of the file, if that is still as it was in `previous`.

    A thread cannot be cancelled, so it only fills the draft. Whatever makes or renames anything happens on
    the event loop, where a cancel comes either before the rename or after the call has succeeded.
    """
    new_folders = list(takewhile(lambda folder: not folder.exists(), path.parents))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(Draft(path, 0o600 if previous.status else 0o666)) as draft:
            await asyncio.to_thread(draft.fill, data)
            if previous.status and sys.platform != "win32":
                with suppress(OSError):  # Only a privileged user can give a file away.
                    os.fchown(draft.file.fileno(), previous.status.st_uid, previous.status.st_gid)
                os.fchmod(draft.file.fileno(), stat.S_IMODE(previous.status.st_mode))
            async with _locked(path.parent):
                if snapshot(path).version != previous.version:
                    raise OSError("something else changed it meanwhile. Read it again")
                draft.publish()
    except BaseException:
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()
        raise


@asynccontextmanager
async def _locked(folder: Path) -> AsyncIterator[None]:
    """Keep other processes from renaming between a check and its rename. Locking the folder needs no file."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            for _ in range(_LOCK_TRIES):
                try:
                    stack.callback(os.close, held := os.open(folder, os.O_RDONLY))
                    fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    stack.close()
                    await asyncio.sleep(_LOCK_SECONDS)
                except OSError:  # Some network file systems have no such lock.
                    break
            else:
                raise OSError("another program keeps its folder locked. Try again")
        yield
