"""Agent Skills: instructions that a model reads only when a task calls for them."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from midstream._core.encoding import well_formed
from midstream._core.errors import GadgetError, UsageError
from midstream._core.media import Document, Image
from midstream._gadget import Gadget, gadget
from midstream.gadgets._skills_folders import NOT_SEARCHED, Skill, find_skills
from midstream.gadgets._text import decode, media_in, read_bytes
from midstream.gadgets._workspace import Workspace

_FILES_LISTED = 100
_INSTRUCTIONS = """\
Skills are instructions for particular tasks. When a task matches one, call UseSkill with its name before \
you start, and follow what it says. The skills are:
"""

logger = logging.getLogger("midstream.skills")


class Skills:
    """The skills in some folders, for an agent's gadgets. The model opens one with `UseSkill(name)`.

    Args:
        folders: Each is a skill, or holds skills. Of two skills with one name, the earlier folder's wins.

    Attributes:
        names: Of the skills that were found.
        problems: For each skill that was left out, its file and the cause. Each is also logged as a warning.
    """

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
            raise UsageError('Skills takes one or more folders, as in Skills("skills", "~/.agents/skills").')
        paths = [Path(os.path.expanduser(folder)).absolute() for folder in folders]  # noqa: PTH111
        for path in paths:
            if not path.is_dir():
                raise UsageError(f"{path} is not a folder. Name one that holds skills, or a SKILL.md.")
        skills, problems = find_skills(paths, _refuse_secret)
        self.names = tuple(skill.name for skill in skills.values())
        self.problems = tuple(problems)
        self._gadgets = skill_gadgets(skills.values(), lambda path: False)
        for problem in problems:
            logger.warning("%s", problem)

    def __iter__(self) -> Iterator[Gadget[..., Any]]:
        return iter(self._gadgets)


def skill_gadgets(skills: Iterable[Skill], withholds: Callable[[Path], bool]) -> list[Gadget[..., Any]]:
    """`UseSkill`, unless there is nothing to use. It reads no secret, and nothing that `withholds` names."""
    offered = {skill.name.lower(): skill for skill in skills if skill.is_for_model}

    def use_skill(name: str, file_path: str | None = None) -> str | Image | Document:
        """Read a skill's instructions, or one of its other files.

        Args:
            name: The skill's name.
            file_path: Only for another file: its path in the skill's folder.
        """
        if not (skill := offered.get(name.strip().lower())):
            nearest = get_close_matches(name[:200].lower(), offered, n=10, cutoff=0)
            raise GadgetError(f"There is no skill {name!r}. The nearest are: {', '.join(nearest)}.")
        if not file_path:
            return skill_text(skill)
        try:
            path = Path(os.path.realpath(skill.folder / file_path))
            if not Path(os.path.realpath(path)).is_relative_to(skill.folder):
                raise OSError("it is outside the skill's folder")
            is_in_git = ".git" in map(str.lower, path.relative_to(skill.folder).parts)
            if is_in_git or withholds(path) or Workspace(skill.folder).withholds(skill.folder / file_path):
                raise OSError("it may hold secrets")
            if path.is_dir():
                raise OSError("it is a folder. Without file_path, the files are listed")
            data = read_bytes(path)
            return media_in(data, path) or decode(data)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise GadgetError(f"Cannot read {file_path!r} of the skill {skill.name}: {cause}.") from None

    if not offered:
        return []
    use = gadget(use_skill, name="UseSkill", read_only=True)
    use._instructions = _INSTRUCTIONS + "\n".join(f"- {s.name}: {s.description}" for s in offered.values())
    return [use]


def skill_text(skill: Skill) -> str:
    """The body, and where its other files are."""
    body = skill.body.replace("${CLAUDE_SKILL_DIR}", str(skill.folder)) or skill.description
    if not (files := list(islice(_other_files(skill.folder), _FILES_LISTED + 1))):
        return body
    listed = ", ".join(files[:_FILES_LISTED]) + (" and more" if files[_FILES_LISTED:] else "")
    return well_formed(
        f"{body}\n\n[This skill's paths are relative to {skill.folder}. "
        f"UseSkill with file_path reads its files: {listed}]"
    )


def _other_files(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in NOT_SEARCHED)
        for name in sorted(files):
            if not name.startswith(".") and name.lower() != "skill.md":
                yield Path(folder, name).relative_to(root).as_posix()


def _refuse_secret(file: Path) -> None:
    if file.is_symlink() and Workspace(file.parent).withholds(file):
        raise OSError("it links to a file that may hold secrets. Make it a copy")
