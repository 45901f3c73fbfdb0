"""Change many paths, all or none.

A journal is written first. If a write fails, or the process is killed, whatever it had changed is put back:
at once, or when the store is next opened. Saving the turn's record is what commits.
"""

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from midstream import UsageError
from midstream._cli.checkpoints.entries import Change, Entry, is_folder, parent, read_entries, status_of
from midstream._cli.checkpoints.git import Git, replace_file
from midstream._cli.checkpoints.turns import Turn, as_json

_DRAFT = ".midstream-undo.tmp"
_FILES_IN_MEMORY = 50


def restore(git: Git, steps: Mapping[str, Change], turn: Turn) -> None:
    """Take each path from `old` to `new`, and then save the turn, which has a new `order`."""
    journal = git.folder / "journal.json"
    replace_file(journal, as_json({"steps": steps, "record": turn.file.name, "order": turn.order}))
    try:
        _apply(git, steps)
        turn.save()
    finally:
        try:
            roll_back(git)
        except OSError as error:
            raise UsageError(
                f"Only some files were changed, and they cannot be put back yet: {error}. Nothing is lost: "
                "mend that, and try again."
            ) from None


def roll_back(git: Git) -> None:
    """Take back an uncommitted `restore`, if there is one. A path that has been edited since stays."""
    journal = git.folder / "journal.json"
    if not journal.exists():
        return
    saved = json.loads(journal.read_bytes())
    record = git.folder.parent / "turns" / saved["record"]
    if not record.exists() or Turn.load(record).order != saved["order"]:
        steps = {path: Change.from_json(pair) for path, pair in saved["steps"].items()}
        now = read_entries(git, steps)
        for folder in {parent(path) for path in steps}:
            if not folder or is_folder(now[folder]):
                with suppress(OSError):
                    (git.root / folder / _DRAFT).unlink()
        back: dict[str, Change] = {}
        for path, (old, new) in sorted(steps.items()):
            found, above = now[path], parent(path)
            is_ours = found == new or is_folder(found) or (not found and is_folder(old) != is_folder(new))
            has_place = not above or is_folder(back[above].new if above in back else now[above])
            if is_ours and (has_place or not old) and found != old:
                back[path] = Change(found, old)
        _apply(git, back)
    journal.unlink()


def _apply(git: Git, steps: Mapping[str, Change]) -> None:
    ordered = [(git.root / path, *steps[path]) for path in sorted(steps)]  # a folder before what it holds
    for path, old, _ in ordered:
        if old and is_folder(old):
            path.chmod(stat.S_IMODE(old.mode) | stat.S_IRWXU)
    for path, old, new in reversed(ordered):
        if is_folder(old) and not is_folder(new):
            # It stays if it holds what the turn did not make, unless a file needs its place.
            if new or not any(path.iterdir()):
                path.rmdir()
        elif old and not is_folder(old) and (not new or is_folder(new)):
            path.unlink()
    for path, old, new in ordered:
        if is_folder(new) and not is_folder(old):
            path.mkdir(mode=0o700)
    files = [(path, new) for path, _, new in ordered if new and new.id]
    for start in range(0, len(files), _FILES_IN_MEMORY):
        batch = files[start : start + _FILES_IN_MEMORY]
        contents = git.contents(entry.id for _, entry in batch)
        for path, entry in batch:
            _write(path, entry, contents[entry.id])
    for path, old, new in reversed(ordered):
        if (kept := new or old) and is_folder(kept) and path.is_dir():
            path.chmod(stat.S_IMODE(kept.mode))


def _write(path: Path, entry: Entry, data: bytes) -> None:
    draft, status = path.with_name(_DRAFT), status_of(path.parent, path.name)
    draft.unlink(missing_ok=True)
    if stat.S_ISLNK(entry.mode):
        draft.symlink_to(os.fsdecode(data))
    elif status and status.st_nlink > 1 and status.st_ino == entry.inode:  # so that its hard links follow
        path.write_bytes(data)
        path.chmod(stat.S_IMODE(entry.mode))
        return
    else:
        draft.touch(mode=0o600, exist_ok=False)
        draft.write_bytes(data)
        if status and hasattr(os, "chown"):
            with suppress(OSError):  # Only a privileged user can give a file away.
                os.chown(draft, status.st_uid, status.st_gid)
        draft.chmod(stat.S_IMODE(entry.mode))
    draft.replace(path)
