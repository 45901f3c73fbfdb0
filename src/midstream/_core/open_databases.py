"""The SQLite files that this process uses as stores, which nothing else in it may open.

On POSIX, closing any descriptor of a file drops all the locks that the process has on it. Another process
would then take the database for unused, and delete what had yet to be merged into it.
"""

import os
import re
from pathlib import Path

_SIDE_FILE = re.compile(r"-(wal|shm|journal|holder-[0-9a-f]+)\Z")

_paths: set[str] = set()


def add_database(real_path: Path) -> None:
    _paths.add(str(real_path))


def is_open_database(path: str | os.PathLike[str]) -> bool:
    """Whether it is such a file, or one that SQLite or the store keeps beside it."""
    if not _paths:
        return False
    real = os.path.realpath(path)
    return real in _paths or _SIDE_FILE.sub("", real) in _paths
