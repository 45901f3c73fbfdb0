"""The SQLite files that this process uses as stores, which nothing else in it may open.

On POSIX, closing any descriptor of a file drops all the locks that the process has on it. Another process
would then take the database for unused, and delete what had yet to be merged into it.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

_SIDE_FILE = re.compile(r"-(wal|shm|journal|holder-[0-9a-f]+)\Z")

_paths: set[str] = set()


def add_database(real_path: Path) -> None:
    _paths.add(str(real_path))


def is_open_database(path: str | os.PathLike[str]) -> bool:
    """Whether it is such a file, or one that SQLite or the store keeps beside it."""
    if not _paths:
        return False
    name = _SIDE_FILE.sub("", Path(path).name)
    # Resolving every path would cost a search more than reading the file does.
    if not Path(path).is_symlink() and not any(each.endswith(name) for each in _paths):
        return _is_hard_link(path)
    real = os.path.realpath(path)
    return real in _paths or _SIDE_FILE.sub("", real) in _paths or _is_hard_link(real)


def _is_hard_link(path: str | os.PathLike[str]) -> bool:
    with suppress(OSError):
        if (status := Path(path).stat()).st_nlink > 1:
            files = (Path(each + side) for each in list(_paths) for side in ("", "-wal", "-shm"))
            return any(file.exists() and os.path.samestat(status, file.stat()) for file in files)
    return False
