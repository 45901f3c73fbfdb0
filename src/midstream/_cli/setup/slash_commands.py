"""Markdown files as slash commands."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from midstream._cli.setup.project import Project, mentioned_files
from midstream.gadgets._seen import file_prompt
from midstream.gadgets._skills_header import split_header, text_of

_PLACEHOLDER = re.compile(r"\$ARGUMENTS\[(\d{1,2})\]|\$ARGUMENTS\b|\$\{ARGUMENTS\}|\$(\d)(?!\d|[.,]\d)")
# Unlike a shell's words, these keep an apostrophe or a backslash.
_WORD = re.compile(r""""([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S+)""")
_SHELL = re.compile(r"(?<!\S)!(`[^`\n]+`)")


@dataclass(frozen=True)
class SlashCommand:
    description: str
    hint: str  # of its arguments
    template: str
    project: Project = field(repr=False)

    def expand(self, arguments: str) -> str:
        """The message to send, after the project's files that it names with an @."""
        words = ["".join(groups) for groups in _WORD.findall(arguments)]
        # Files that use $0 count from 0, and others from 1.
        first = 0 if any(found[2] == "0" for found in _PLACEHOLDER.finditer(self.template)) else 1
        is_used = False

        def argument(found: re.Match[str]) -> str:
            nonlocal is_used
            number = int(found[1]) if found[1] else int(found[2]) - first if found[2] else None
            if number is not None and number >= len(words):
                return "" if self.hint or found[1] else found[0]  # It may be a price, or awk's.
            is_used = True
            return arguments.strip() if number is None else words[number]

        # The model runs it, so that it needs approval like any other command.
        template = _SHELL.sub(r"(run \1 to see)", self.template)
        message = _PLACEHOLDER.sub(argument, template)
        if words and not is_used:
            message += f"\n\n{arguments.strip()}"
        return "".join([*self._attachments(message), message])

    def _attachments(self, message: str) -> Iterator[str]:
        for file in mentioned_files(message, self.project.here):
            with suppress(OSError):  # The model can still ask to read it.
                yield file_prompt(self.project.name_of(file), self.project.read(file))


def command_name(name: str) -> str:
    return "/" + re.sub(r"[^\w:.-]+", "-", name.lower())


def read_commands(
    folder: Path, project: Project, problems: list[str], *, is_personal: bool
) -> dict[str, SlashCommand]:
    """`git/push.md` is /git:push, and also /push if that is free."""
    commands: dict[str, SlashCommand] = {}
    for inner, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(inner, name) for name in sorted(names) if not name.startswith(".")):
            if file.suffix.lower() != ".md" or file.stem.lower() == "readme":
                continue
            try:
                fields, body = split_header(project.read(file, is_personal=is_personal))
                if not body:
                    raise OSError("it is empty. Write the message that it should send")
            except OSError as error:
                cause = error.strerror or error
                problems.append(f"The command {project.name_of(file)} is left out: {cause}.")
                continue
            description = text_of(fields.get("description")) or body.partition("\n")[0].lstrip("# ")
            command = SlashCommand(description, text_of(fields.get("argument-hint")), body, project)
            commands[command_name(":".join(file.relative_to(folder).with_suffix("").parts))] = command
            commands.setdefault(command_name(file.stem), command)
    return commands
