"""Replace a file all at once, or not at all."""

import asyncio
import os
import stat
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from midstream.gadgets._text import check_regular


def writable_status(path: Path) -> os.stat_result | None:
    """The status of a file that may be replaced; None if there is none yet."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    check_regular(status.st_mode)
    # A rename would go through, since it asks only the folder's permission.
    if not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    return status


async def write(path: Path, data: bytes, previous: os.stat_result | None) -> None:
    """Put `data` in place of the file whose status was `previous`.

    A thread cannot be cancelled, so it only fills a temporary file. Whatever makes or renames anything
    happens on the event loop, where a cancel comes either before the rename or after the call has succeeded.
    """
    new_folders = list(takewhile(lambda folder: not folder.exists(), path.parents))
    temporary = path.with_name(f".midstream-{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(mode=0o600 if previous else 0o666, exist_ok=False)
        await asyncio.to_thread(_fill, temporary, data, previous)
        if _version(writable_status(path)) != _version(previous):
            raise OSError("something else changed it meanwhile. Read it again")
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()
        raise


def _fill(temporary: Path, data: bytes, previous: os.stat_result | None) -> None:
    # This mode never makes the file, so one that a cancel has removed stays removed.
    with temporary.open("r+b") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if previous:
        if hasattr(os, "chown"):
            with suppress(OSError):  # Only a privileged user can give a file away.
                os.chown(temporary, previous.st_uid, previous.st_gid)
        temporary.chmod(stat.S_IMODE(previous.st_mode))


def _version(status: os.stat_result | None) -> tuple[int, int, int] | None:
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None
