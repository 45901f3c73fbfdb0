"""AGENTS.md and CLAUDE.md: the user's, the project's, and a subfolder's once the agent works there."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from platformdirs import user_config_path

from midstream import GadgetCall, Hook, Request
from midstream._cli.setup.project import Project, file_named, home, mentioned_files

_MAX_IMPORT_DEPTH = 5
_PATH_PARAMETERS = ("file_path", "directory_path", "path", "cwd")
# Notes in these are a dependency's, and say nothing of how the user wants the work done.
_DEPENDENCIES = {".git", ".venv", "node_modules", "site-packages", "third_party", "vendor"}


class Notes(Hook):
    """`prompt` is for the system prompt. As a hook, it adds the subfolders' notes to that."""

    _judges_scripts = False

    def __init__(self, project: Project, problems: list[str]) -> None:
        self._project, self._problems = project, problems
        self.names: list[str] = []
        self._read: set[str] = set()
        personal = (
            file_named(user_config_path("midstream"), "AGENTS.md"),
            file_named(home() / ".agents", "AGENTS.md"),
            file_named(home() / ".codex", "AGENTS.md"),
            file_named(home() / ".claude", "CLAUDE.md"),
        )
        parts = [self._first(personal, is_personal=True), *map(self._of_folder, reversed(project.folders))]
        self.prompt = "\n\n".join(filter(None, parts))
        self._at_start = frozenset(self._read)
        self._subfolders: dict[Path, str] = {}
        self._has_seen_history = False

    def before_call(self, call: GadgetCall) -> None:
        """Here, and not from the history alone, which lacks a script's calls."""
        here = self._project.here
        for name in filter(None, map(call.parameters.get, _PATH_PARAMETERS)):
            with suppress(ValueError, TypeError):
                folder = here
                for part in Path(os.path.realpath(here / name)).relative_to(here).parts:
                    folder /= part
                    if part in _DEPENDENCIES or not os.path.isdir(folder):  # noqa: PTH112 (it does not raise)
                        break
                    if folder not in self._subfolders:
                        self._subfolders[folder] = self._of_folder(folder)

    def before_request(self, request: Request) -> Request | None:
        if len(request.messages) == 1:  # a new chat
            self._subfolders, self._read = {}, set(self._at_start)
        elif not self._has_seen_history:  # a resumed one
            for part in (part for message in request.messages for part in message.parts):
                if isinstance(part, GadgetCall):
                    self.before_call(part)
        self._has_seen_history = True
        added = [notes for notes in self._subfolders.values() if notes]
        return replace(request, system="\n\n".join([request.system, *added])) if added else None

    def _of_folder(self, folder: Path) -> str:
        places = [(folder, "AGENTS.md"), (folder, "CLAUDE.md"), (folder / ".claude", "CLAUDE.md")]
        shared = self._first(file_named(*place) for place in places)
        return "\n\n".join(filter(None, (shared, self._first([file_named(folder, "CLAUDE.local.md")]))))

    def _first(self, files: Iterable[Path | None], *, is_personal: bool = False) -> str:
        texts = (self._text(file, is_personal) for file in files if file and os.path.isfile(file))  # noqa: PTH113
        return next(filter(None, texts), "")

    def _text(self, file: Path, is_personal: bool, depth: int = 0) -> str:
        """With the files that it imports by `@path`."""
        name, real = self._project.name_of(file), os.path.realpath(file)
        if real in self._read:
            return ""
        try:
            if depth and not is_personal and not file.is_relative_to(self._project.root):
                raise OSError("a project's notes can import only its own files")
            text = self._project.read(file, is_personal=is_personal).strip()
        except OSError as error:
            self._problems.append(f"{name} is left out: {error.strerror or error}.")
            return ""
        if not text:
            return ""
        self._read.add(real)
        self.names.append(name)
        imported = mentioned_files(text, file.parent) if depth < _MAX_IMPORT_DEPTH else ()
        parts = [f"The {'user' if is_personal else 'project'}'s {name} says:\n\n{text}"]
        parts += [self._text(other, is_personal, depth + 1) for other in imported]
        return "\n\n".join(filter(None, parts))
