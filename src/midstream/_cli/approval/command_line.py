"""What can be told of a command from its words alone."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

# Shells, interpreters and launchers: their arguments are a program.
_RUNS_ANYTHING = re.compile(
    r"((a|ba|da|z|k|c|tc|fi|pw|tcl|s)?sh|nu|cmd|powershell|busybox|i?python|py|pypy|node(js)?|deno|bun|tsx|ts-node"
    r"|perl|ruby|php|lua(jit)?|r|rscript|julia|java|osascript|[gmn]?awk|sed|find|sqlite|psql|env|xargs|sudo|su|doas"
    r"|nice|nohup|setsid|stdbuf|time|timeout|watch|flock|strace|npx|pnpx|bunx|uvx|pipx)[\d.]*w?(\.exe)?"
)
_LAUNCHING_SUBCOMMANDS = ("run", "exec", "x", "dlx", "tool", "eval", "shell")
_READERS = ("ls", "cat", "head", "tail", "wc", "grep", "diff", "echo")

# "Always" covers other arguments only for these. Any command that is not listed may have a form that
# discards work, as `git checkout -b` has `git checkout -- .`.
_HARMLESS_PROGRAMS = (*_READERS, "touch", "mkdir", "pytest", "mypy")
_HARMLESS_SUBCOMMANDS = {
    "git": ("status", "diff", "log", "show", "blame", "ls-files", "rev-parse", "add", "commit"),
    "cargo": ("test", "check", "build"),
    "go": ("test", "vet"),
    **dict.fromkeys(("npm", "pnpm", "yarn"), ("test", "ls")),
}
_TEST_RUNNER = re.compile(r"(python[\d.]* -m|(uv|poetry|pdm) run) (pytest|unittest|mypy)")
# The options with which even those overwrite or empty a path, or replace a commit.
_DISCARDING_OPTIONS = re.compile(r"--?(o|out\w*|am(e|en|end)?|basetemp|junit-?xml|log-file|\w+profile)(=.*)?")


@dataclass(frozen=True)
class CommandLine:
    argv: tuple[str, ...]
    folder: str = "."

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> "CommandLine":
        """A model may have written the list as JSON text, which the library accepts."""
        argv = parameters.get("argv", ())
        try:
            words = tuple(map(str, json.loads(argv) if isinstance(argv, str) else argv))
        except (ValueError, TypeError):
            words = (str(argv),)
        return cls(words, os.path.normpath(str(parameters.get("cwd") or ".").replace("\0", "")))

    @property
    def only_reads(self) -> bool:
        return _program(self.argv) in _READERS

    def harmless_start(self) -> tuple[str, ...]:
        """Its first words, if they are known not to discard work whatever follows. Otherwise nothing."""
        program = _program(self.argv)
        if any(map(_DISCARDING_OPTIONS.fullmatch, self.argv[1:])) and not self.only_reads:
            return ()
        if _TEST_RUNNER.fullmatch(" ".join((program, *self.argv[1:3]))):
            return self.argv[:3]
        if program in _HARMLESS_PROGRAMS:
            return self.argv[:1]
        return self.argv[:2] if "".join(self.argv[1:2]) in _HARMLESS_SUBCOMMANDS.get(program, ()) else ()

    def runs(self, start: Sequence[str]) -> bool:
        """Whether it has a command that begins so. It sees past folders and options, and into a launcher."""
        words = self._words()
        return any(
            _program(words[n : n + 1]) == _program(start) and _leads(start[1:], words[n + 1 :])
            for n in range(len(words) if self._launches() else 1)
        )

    def paths(self) -> list[Path]:
        """Each word that is written as a path, resolved, whether or not the file exists yet."""
        words = [word for word in self._words()[1:] if "/" in word and not re.search(r"[*\0]", word)]
        return [Path(os.path.realpath(Path(self.folder, os.path.expanduser(word)))) for word in words]  # noqa: PTH111

    def _launches(self) -> bool:
        subcommand = "".join(self.argv[1:2])
        return bool(_RUNS_ANYTHING.fullmatch(_program(self.argv))) or subcommand in _LAUNCHING_SUBCOMMANDS

    def _words(self) -> Sequence[str]:
        """With those inside a launcher's arguments."""
        return re.findall(r"""[^\s;&|()<>`'"]+""", " ".join(self.argv)) if self._launches() else self.argv


def _program(argv: Sequence[str]) -> str:
    return PurePath(argv[0]).name.lower() if argv else ""


def _leads(words: Sequence[str], arguments: Sequence[str]) -> bool:
    """Whether `arguments` begin with `words`, once options and their values are passed over."""
    rest, follows_option = list(words), False
    for argument in arguments:
        if rest and argument == rest[0]:
            rest.pop(0)
        elif not (follows_option or argument.startswith("-") or "".join(rest[:1]).startswith("-")):
            break
        follows_option = argument.startswith("-")
    return not rest
