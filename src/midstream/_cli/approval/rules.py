"""Which calls are denied, which need no asking, and which ask whatever else is allowed."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path, PurePath
from typing import Any

from midstream import Gadget, GadgetCall, UsageError
from midstream._cli.settings import Settings, config_path

SECRET_WARNING = "This file may hold secrets."

_SECRET = re.compile(
    r"\.env(?!.*(example|sample|template|dist))([._-].*|rc)?|.*\.(env|pem|key|p12|pfx)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|\.(netrc|npmrc|pypirc|pgpass|git-credentials)|credentials|(credentials|secrets)\.(json|ya?ml|toml)",
    re.IGNORECASE,
)
# Shells, interpreters and launchers: their arguments are a program.
_RUNS_ANYTHING = re.compile(
    r"((a|ba|da|z|k|c|tc|fi|pw|tcl|s)?sh|nu|cmd|powershell|busybox|i?python|py|pypy|node(js)?|deno|bun|tsx|ts-node"
    r"|perl|ruby|php|lua(jit)?|r|rscript|julia|java|osascript|[gmn]?awk|sed|find|sqlite|psql|env|xargs|sudo|su|doas"
    r"|nice|nohup|setsid|stdbuf|time|timeout|watch|flock|strace|npx|pnpx|bunx|uvx|pipx)[\d.]*w?(\.exe)?"
)
_LAUNCHING_SUBCOMMANDS = ("run", "exec", "x", "dlx", "tool", "eval", "shell")
_DESTRUCTIVE = ("rm", "rmdir", "mv", "cp", "ln", "dd", "tee", "shred", "chmod", "chown", "kill", "rsync")
_READERS = ("ls", "cat", "head", "tail", "wc", "grep", "diff", "echo")
_NO_SUBCOMMANDS = (*_READERS, "touch", "mkdir", "pytest", "mypy")


@dataclass(frozen=True)
class Rule:
    """A gadget's calls. Of commands, those that begin with `words` or, with a `folder`, are just them."""

    gadget: str
    words: tuple[str, ...] = ()
    folder: str | None = None

    def __str__(self) -> str:
        return "this exact command" if self.folder is not None else shlex.join(self.words) or self.gadget

    def allows(self, call: GadgetCall) -> bool:
        argv = _argv(call)
        if self.folder is not None:
            return (call.gadget_name, argv, _folder(call)) == (self.gadget, self.words, self.folder)
        return (call.gadget_name, argv[: len(self.words)]) == (self.gadget, self.words)

    def denies(self, call: GadgetCall) -> bool:
        """Wider than `allows`: it sees past a program's folder and options, and into a launcher."""
        if call.gadget_name != self.gadget or not self.words:
            return call.gadget_name == self.gadget
        argv = _words(call)
        starts = range(len(argv) if _launches(argv) else 1)
        program = _program(self.words)
        return any(
            _program(argv[n : n + 1]) == program and _leads(self.words[1:], argv[n + 1 :]) for n in starts
        )


@dataclass
class Rules:
    allowed: list[Rule] = field(default_factory=list)
    denied: list[Rule] = field(default_factory=list)
    always: list[Rule] = field(default_factory=list)  # what the person has allowed, for one chat

    @classmethod
    def of(cls, settings: Settings, gadgets: Iterable[Gadget]) -> "Rules":
        names = [*(gadget.name for gadget in gadgets), "RunScript"]

        def parsed(key: str) -> Iterator[Rule]:
            for text in getattr(settings, key):
                source = f"{config_path()}: {key}" if text in getattr(settings.file, key) else f"--{key}"
                yield _parsed(text, source, names)

        return cls(list(parsed("allow")), list(parsed("deny")))

    def allow(self, call: GadgetCall, *, is_built_in: bool) -> bool:
        """Another gadget of the name `RunCommand` may give `argv` any meaning."""
        return any(rule.allows(call) for rule in self.allowed + self.always if is_built_in or not rule.words)


def offer(call: GadgetCall, *, is_built_in: bool) -> Rule:
    """What "always" would allow."""
    name, argv = call.gadget_name, _argv(call)
    if not (is_built_in and name == "RunCommand"):
        return Rule(name)
    if _program(argv) in _NO_SUBCOMMANDS:
        return Rule(name, argv[:1])
    has_subcommand = len(argv) > 1 and re.fullmatch(r"[a-z][\w:-]*", argv[1])
    if has_subcommand and not (_launches(argv) or _program(argv) in _DESTRUCTIVE):
        return Rule(name, argv[:2])
    return Rule(name, argv, _folder(call))


def is_secret(path: PurePath) -> bool:
    return bool(_SECRET.fullmatch(path.name))


def names_a_secret(parameters: dict[str, Any]) -> bool:
    return _leads_to_secret(path_of(parameters), must_exist=False)


def caution(call: GadgetCall, *, on_terminal: bool) -> str | None:
    """Why a call of a built-in must be asked about, whatever has been allowed."""
    is_command, paths = call.gadget_name == "RunCommand", [path_of(call.parameters)]
    writes = call.gadget_name in ("WriteFile", "EditFile")
    if is_command:  # all that can be known is which files it names
        argv = _words(call)
        paths = [Path(_folder(call), word) for word in argv[1:] if not re.search(r"[*\0]", word)]
        writes = _program(argv) not in _READERS
    if on_terminal and any(_leads_to_secret(path, must_exist=is_command) for path in paths):
        return SECRET_WARNING
    for path in paths if writes else ():
        resolved = Path(os.path.realpath(path))
        if ".git" in (part.lower() for part in path.parts + resolved.parts):
            return "This is under .git, where a file can make git run a command."
        if resolved.is_relative_to(os.path.realpath(config_path().parent)):
            return "This is in midstream's own config."
    return None


def path_of(parameters: dict[str, Any]) -> Path:
    """The file that a built-in's call names."""
    return Path(str(parameters.get("file_path") or parameters.get("path") or ".").replace("\0", ""))


def _leads_to_secret(path: Path, *, must_exist: bool) -> bool:
    is_file = os.path.isfile(path) if must_exist else not os.path.isdir(path)  # noqa: PTH112, PTH113
    return is_file and (is_secret(path) or is_secret(PurePath(os.path.realpath(path))))


def _parsed(text: str, source: str, gadgets: Sequence[str]) -> Rule:
    spellings = {name.lower().replace("_", ""): name for name in gadgets}
    spelling = text.strip().lower().replace("_", "")
    if text in gadgets or spelling in spellings:
        return Rule(text if text in gadgets else spellings[spelling])
    try:
        words = shlex.split(text.replace("\N{NO-BREAK SPACE}", " "))
    except ValueError as error:
        raise UsageError(f"{source} cannot take {text!r}: {error}.") from None
    if not words or re.search(r"[,(]", words[0]) or re.search(r"\*$|&&|[|;]", text):
        wanted = "A rule is one gadget's name, or the first words of one command, such as 'git diff'."
        raise UsageError(f"{source} cannot take {text!r}. {wanted}")
    close = get_close_matches(words[0].lower(), spellings, n=1, cutoff=0.8)
    close += [name for name in spellings if text.istitle() and name.startswith(spelling)]  # as in "Edit"
    if close and not shutil.which(words[0]):  # a misspelt rule would deny nothing
        raise UsageError(
            f"{source} names no gadget or program: {text!r}. Did you mean {spellings[close[0]]!r}?"
        )
    return Rule("RunCommand", tuple(words))


def _argv(call: GadgetCall) -> tuple[str, ...]:
    """A model may have written the list as JSON text, which the library accepts."""
    argv = call.parameters.get("argv", ())
    try:
        return tuple(map(str, json.loads(argv) if isinstance(argv, str) else argv))
    except (ValueError, TypeError):
        return (str(argv),)


def _words(call: GadgetCall) -> Sequence[str]:
    """A command's words, with those inside a launcher's arguments."""
    argv = _argv(call)
    return re.findall(r"""[^\s;&|()<>`'"]+""", " ".join(argv)) if _launches(argv) else argv


def _folder(call: GadgetCall) -> str:
    return os.path.normpath(str(call.parameters.get("cwd") or ".").replace("\0", ""))


def _program(argv: Sequence[str]) -> str:
    return PurePath(argv[0]).name.lower() if argv else ""


def _launches(argv: Sequence[str]) -> bool:
    return bool(_RUNS_ANYTHING.fullmatch(_program(argv))) or "".join(argv[1:2]) in _LAUNCHING_SUBCOMMANDS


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
