"""Load all of it for the working directory. A broken file costs no other."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_config_path

from midstream import Gadget
from midstream._cli.setup.notes import Notes
from midstream._cli.setup.project import Project, home
from midstream._cli.setup.slash_commands import SlashCommand, command_name, read_commands
from midstream._cli.text import counted
from midstream.gadgets._listing import some_of
from midstream.gadgets._skills import skill_gadgets, skill_text
from midstream.gadgets._skills_folders import find_skills

# In the project and in the home folder. Of two with one name, the earlier wins.
_SKILL_FOLDERS = (".agents/skills", ".claude/skills", ".codex/skills", ".github/skills")
_COMMAND_FOLDERS = (".agents/commands", ".claude/commands", ".codex/prompts", ".cursor/commands")


@dataclass(frozen=True)
class Setup:
    notes: Notes
    skills: list[Gadget]
    commands: dict[str, SlashCommand]
    problems: list[str]
    _skill_names: list[str]
    _command_names: list[str]

    @classmethod
    def load(cls, withholds: Callable[[Path], bool]) -> "Setup":
        """`withholds` says whether a file must be kept from the model."""
        project = Project(withholds)
        places = _places(project, _SKILL_FOLDERS, "skills")
        personal = [folder for folder, is_personal in places.items() if is_personal]

        def check(file: Path) -> None:
            # A project may link to one of the user's own skills.
            real = Path(os.path.realpath(file))
            is_own = any(file.is_relative_to(f) or real.is_relative_to(f.resolve()) for f in personal)
            project.check(file, is_personal=is_own)

        skills, problems = find_skills(places, check)
        commands: dict[str, SlashCommand] = {}
        for folder, is_personal in _places(project, _COMMAND_FOLDERS, "commands").items():
            commands = read_commands(folder, project, problems, is_personal=is_personal) | commands
        names = sorted({id(command): name for name, command in sorted(commands.items())}.values())
        for skill in skills.values():
            if skill.is_for_user:
                command = SlashCommand(skill.description, skill.hint, skill_text(skill), project)
                commands.setdefault(command_name(skill.name), command)
        gadgets = skill_gadgets(skills.values(), withholds)
        notes = Notes(project, problems)
        return cls(notes, gadgets, commands, problems, [skill.name for skill in skills.values()], names)

    def banner(self) -> list[str]:
        lines = [f"Following {', '.join(dict.fromkeys(self.notes.names))}."] if self.notes.names else []
        for noun, names in (("skill", self._skill_names), ("command", self._command_names)):
            if names:
                lines.append(f"{counted(len(names), noun)}: {some_of(names)}.")
        return lines


def _places(project: Project, names: Iterable[str], ours: str) -> dict[Path, bool]:
    """The folders that exist, the nearest first, and whether each is the user's own."""
    places = {folder / name: False for folder in project.folders for name in names}
    places |= dict.fromkeys([user_config_path("midstream") / ours, *(home() / name for name in names)], True)
    return {folder: is_personal for folder, is_personal in places.items() if os.path.isdir(folder)}  # noqa: PTH112
