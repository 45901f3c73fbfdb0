"""List a folder's contents, briefly."""

import os
import re
import stat
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from midstream.gadgets._text import read_bytes

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_ENTRIES = 500
_MOST_NAMED = 10

# The rules in force, each with the folder that it counts from, outermost first.
_Rules = list[tuple[Path, "GitIgnoreSpec"]]


def list_directory(root: Path, top: Path, max_depth: int) -> str:
    """Walk level by level, so that the cap falls on the deepest entries. No link is followed."""
    now = time.time()
    shown: dict[Path, str] = {}
    ignored: list[str] = []
    unshown = 0
    folders = deque([(top, 1, _inherited_rules(root, top))])
    while folders and len(shown) < MAX_ENTRIES:
        folder, depth, rules = folders.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError:
            if folder == top:
                raise
            shown[folder] += " (unreadable)"
            continue
        rules = rules + _own_rules(folder)
        for entry in entries:
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            name = _printable(path.relative_to(top).as_posix() + ("/" if is_folder else ""))
            if entry.name == ".git" or _is_ignored(path, is_folder, rules):
                ignored.append(name)
            elif len(shown) == MAX_ENTRIES:
                unshown += 1
            else:
                with suppress(OSError):  # It may be gone by now.
                    shown[path] = f"{name} {_details(entry.stat(follow_symlinks=False), now)}"
                    if is_folder and depth < max_depth:
                        folders.append((path, depth + 1, rules))

    lines = [shown[path] for path in sorted(shown)] or ["[Nothing to list.]" if ignored else "[Empty.]"]
    if ignored:
        more = f" and {len(ignored) - _MOST_NAMED} more" if len(ignored) > _MOST_NAMED else ""
        lines.append(f"[Left out, as git ignores them: {', '.join(ignored[:_MOST_NAMED])}{more}]")
    if unshown or folders:
        lines.append(
            f"[Stopped at {MAX_ENTRIES} entries. Left out: {unshown} more entries, and the contents of "
            f"{len(folders)} folders. List a subfolder, or use a lower max_depth.]"
        )
    return "\n".join(lines)


def _inherited_rules(root: Path, top: Path) -> _Rules:
    rules: _Rules = []
    folder = root
    for name in top.relative_to(root).parts:
        rules += _own_rules(folder)
        folder /= name
        if _is_ignored(folder, True, rules):
            rules = []  # Whoever names an ignored folder wants to see into it.
    return rules


def _own_rules(folder: Path) -> _Rules:
    from pathspec import GitIgnoreSpec

    path = folder / ".gitignore"
    try:
        # Like git, do not follow a link here: it may lead out of the root.
        lines = [] if path.is_symlink() else read_bytes(path).decode("utf-8-sig", "replace").splitlines()
    except OSError:
        return []
    patterns: list[Any] = []
    for line in lines:
        with suppress(ValueError, re.error):  # Git passes over a malformed pattern too.
            patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
    return [(folder, GitIgnoreSpec(patterns, backend="simple"))]


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + ("/" if is_folder else "")).include
        if verdict is not None:
            return verdict
    return False


def _printable(name: str) -> str:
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
