"""List a folder's contents, briefly."""

import os
import stat
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from midstream.gadgets._ignore import inherited_rules, is_ignored, scan

MAX_ENTRIES = 500
MAX_WHOLE_LINES = 200_000


def list_directory(root: Path, top: Path, max_depth: int, *, whole: bool) -> str:
    """Walk level by level, so that the cap falls on the deepest entries. No link is followed.

    A `whole` listing has a line for every entry and no notes, or else it raises.
    """
    now, most = time.time(), MAX_WHOLE_LINES if whole else MAX_ENTRIES
    shown: dict[Path, str] = {}
    ignored: list[str] = []
    unshown = 0
    folders = deque([(top, 1, inherited_rules(root, top))])
    while folders and len(shown) < most:
        folder, depth, rules = folders.popleft()
        try:
            entries, rules = scan(str(folder), rules)
        except OSError:
            if folder == top:
                raise
            if whole:
                raise OSError(f"{folder.relative_to(top)} is unreadable") from None
            shown[folder] += " (unreadable)"
            continue
        prefix = "" if folder == top else f"{folder.relative_to(top).as_posix()}/"
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            name = printable(prefix + entry.name + "/" * is_folder)
            if is_ignored(entry.path, is_folder, rules):
                ignored.append(name)
            elif len(shown) == most:
                unshown += 1
            else:
                path = Path(entry.path)
                with suppress(OSError):  # It may be gone by now.
                    shown[path] = f"{name} {_details(entry.stat(follow_symlinks=False), now)}"
                    if is_folder and depth < max_depth:
                        folders.append((path, depth + 1, rules))

    lines = [shown[path] for path in sorted(shown)]
    if whole:
        if unshown or folders:
            raise OSError(f"it has over {most} entries. List a subfolder, or use a lower max_depth")
        return "\n".join(lines)
    lines = lines or ["[Nothing to list.]" if ignored else "[Empty.]"]
    if ignored:
        lines.append(f"[Left out, as git ignores them: {some_of(ignored)}]")
    if unshown or folders:
        lines.append(
            f"[Stopped at {MAX_ENTRIES} entries. Left out: {unshown} more entries, and the contents of "
            f"{len(folders)} folders. List a subfolder, or use a lower max_depth.]"
        )
    return "\n".join(lines)


def some_of(names: list[str], most: int = 10) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _details(status: os.stat_result, now: float) -> str:
    seconds = max(now - status.st_mtime, 0)
    age = _scaled(seconds, {"y": 31_557_600, "d": 86_400, "h": 3600, "min": 60, "s": 1})
    if stat.S_ISDIR(status.st_mode):
        return f"({age} old)"
    if stat.S_ISREG(status.st_mode):
        return f"({_scaled(status.st_size, {'GB': 10**9, 'MB': 10**6, 'kB': 1000, 'B': 1})}, {age} old)"
    return f"({'link' if stat.S_ISLNK(status.st_mode) else 'special file'}, {age} old)"


def _scaled(amount: float, units: dict[str, int]) -> str:
    unit = next(unit for unit, size in units.items() if amount >= size or size == 1)
    return f"{amount / units[unit]:.0f}{unit}"
