"""Find skills in folders, and read their SKILL.md."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from midstream.gadgets._skills_header import read_markdown, split_header, text_of

_MAX_NAME_CHARACTERS = 64
_MAX_DESCRIPTION_CHARACTERS = 1_024
_MAX_DEPTH = 4
NOT_SEARCHED = ("node_modules", "__pycache__")


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    folder: Path
    hint: str  # of its arguments, as a slash command
    is_for_model: bool
    is_for_user: bool


def find_skills(
    folders: Iterable[Path], check: Callable[[Path], object]
) -> tuple[dict[str, Skill], list[str]]:
    """The skills by their names in lower case, and a message for each that is left out.

    Of two with one name, the one in the earlier folder wins. `check` raises `OSError` for a file to refuse.
    """
    skills: dict[str, Skill] = {}
    problems: list[str] = []
    seen: set[str] = set()
    for folder in folders:
        here: dict[str, Skill] = {}
        for file in _skill_files(folder, _MAX_DEPTH, seen, problems):
            try:
                check(file)
                skill = _read(file)
                if (first := here.setdefault(skill.name.lower(), skill)) is not skill:
                    raise OSError(f"{first.folder} is named {skill.name!r} too. Rename one")
            except OSError as error:
                problems.append(f"The skill {file} is left out: {error.strerror or error}.")
        skills |= {name: skill for name, skill in here.items() if name not in skills}
    return skills, problems


def _skill_files(folder: Path, depth: int, seen: set[str], problems: list[str]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        problems.append(f"The skills in {folder} are left out: {error.strerror}.")
        return
    if file := next((entry for entry in entries if entry.name.lower() == "skill.md"), None):
        yield file
    elif depth:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in NOT_SEARCHED and os.path.isdir(entry):  # noqa: PTH112
                yield from _skill_files(entry, depth - 1, seen, problems)


def _read(file: Path) -> Skill:
    """Laxer than the specification, as it advises for clients: only what cannot be used is refused."""
    fields, body = split_header(read_markdown(file))
    if not fields:
        raise OSError("it has no header. Begin it with ---, a name, a description and --- again")
    name, description = text_of(fields.get("name")) or file.parent.name, text_of(fields.get("description"))
    if not description:
        raise OSError("it has no description. Add one that says when to use it")
    if len(name) > _MAX_NAME_CHARACTERS or not name.isprintable():
        raise OSError(f"its name must be at most {_MAX_NAME_CHARACTERS} printable characters")
    target = Path(os.path.realpath(file))  # Tools for dotfiles link each file, not the folder.
    return Skill(
        name=name,
        description=description[:_MAX_DESCRIPTION_CHARACTERS],
        body=body,
        folder=target.parent if target.name.lower() == "skill.md" else Path(os.path.realpath(file.parent)),
        hint=text_of(fields.get("argument-hint")),
        is_for_model=text_of(fields.get("disable-model-invocation")).lower() not in ("true", "yes"),
        is_for_user=text_of(fields.get("user-invocable")).lower() not in ("false", "no"),
    )
