"""The rules of --allow and --deny, and those that "always" adds."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from midstream import GadgetCall, UsageError
from midstream._cli.approval.command_line import CommandLine
from midstream._cli.folders import config_path
from midstream._cli.settings import Settings
from midstream.gadgets._paths import PathGlobs

_FORMS = "A rule is one gadget's name, one path or glob, or the first words of one command, as in 'git diff'."


@dataclass(frozen=True)
class Rule:
    """What the user wrote. One word can be read in several ways: `docs` may be a gadget or a folder."""

    text: str
    gadget: str = ""  # its name, or PREFIX_* for the tools of an MCP server
    command: tuple[str, ...] = ()  # its first words
    path: str = ""  # a glob
    source: str = ""  # the flag, or the config's key

    def names(self, gadget: str) -> bool:
        if self.gadget.endswith("_*"):
            return gadget.startswith(self.gadget[:-1])
        return _plain(gadget) == _plain(self.gadget)

    def begins(self, line: CommandLine) -> bool:
        return bool(self.command) and line.argv[: len(self.command)] == self.command

    def require_match(self, gadgets: Iterable[str]) -> None:
        """Refuse a rule that can match nothing: a misspelt one would deny nothing, in silence."""
        spellings = {_plain(name): name for name in gadgets}
        if self.path or self.text.startswith("RunCommand ") or any(map(self.names, spellings.values())):
            return
        word = self.command[0]
        if shutil.which(word) or (len(self.command) > 1 and shutil.which(word.lower())):
            return
        close = get_close_matches(_plain(word), spellings, n=1, cutoff=0.8)
        close += [name for name in spellings if word.istitle() and name.startswith(_plain(word))]  # "Edit"
        problem = f"{self.source} names no gadget, program or file: {self.text!r}."
        if close and _plain(word) == close[0]:
            raise UsageError(f"{self.source} cannot take {self.text!r}. {_FORMS}")
        if close:
            raise UsageError(f"{problem} Did you mean {spellings[close[0]]!r}?")
        if word[0].isupper():
            raise UsageError(f"{problem} The gadgets are: {', '.join(spellings.values())}.")
        if self.source.startswith("--"):  # the config also serves other folders, with other programs
            later = f"{f'./{self.text}'!r} for a file, or {f'RunCommand {self.text}'!r} for a program"
            raise UsageError(f"{problem} If it is yet to come, write {later}.")


@dataclass(frozen=True)
class Always:
    """What the person may allow for the rest of a chat: a gadget, a command, or reading a folder."""

    gadget: str = ""
    start: tuple[str, ...] = ()
    exact: CommandLine | None = None
    folder: Path | None = None  # one outside, to read

    @classmethod
    def of(cls, call: GadgetCall, *, is_command: bool) -> "Always":
        """The one that covers this call."""
        if not is_command:
            return cls(call.gadget_name)
        line = CommandLine.of(call.parameters)
        start = line.harmless_start()
        return cls(call.gadget_name, start, None if start else line)

    def __str__(self) -> str:
        if self.folder:
            return f"reading {self.folder}"
        return "this exact command" if self.exact else shlex.join(self.start) or self.gadget


def read_rules(settings: Settings, key: Literal["allow", "deny"]) -> list[Rule]:
    rules = []
    for text in getattr(settings, key):
        source = f"{config_path()}: {key}" if text in getattr(settings.file, key) else f"--{key}"
        try:
            rules.append(_parsed(text.replace("\N{NO-BREAK SPACE}", " ").strip(), source, key))
        except (ValueError, UsageError) as error:
            raise UsageError(f"{source} cannot take {text!r}. {str(error).rstrip('.')}.") from None
    return rules


def globs(rules: Iterable[Rule]) -> list[str]:
    return [rule.path for rule in rules if rule.path]


def _parsed(text: str, source: str, key: str) -> Rule:
    is_glob = bool(re.search(r"[*?\[{]", text))
    found = glob.iglob(os.path.expanduser(text), recursive=True, include_hidden=True)  # noqa: PTH111, PTH207
    is_one_word = len(text.split()) == 1
    exists = os.path.lexists(text) or (not is_one_word and any(found))
    words = [text] if exists else shlex.split(text)
    is_several = re.search(r"&&|[|;]", text) or re.match(r"\S*[,(]", re.sub(r"\{.*\}", "", text))
    if not exists and (is_several or not words):
        raise UsageError(_FORMS)
    if len(words) > 1:
        if text.endswith("*") or re.search(r"\*|^\.\w", words[0]):
            raise UsageError(_FORMS)
        return Rule(text, command=tuple(words[words[0] == "RunCommand" :]), source=source)

    word = words[0]
    is_path = exists or is_glob or bool(re.search(r"[./\\]", word))
    if key == "allow" and not is_glob:
        # To allow a program is not to allow changing it, and no folder may give the config's words a meaning.
        is_path &= not shutil.which(word) and (source.startswith("--") or bool(re.search(r"[./\\]", word)))
    if is_path:
        PathGlobs(Path.cwd(), [word])
    gadget = word if re.fullmatch(r"[\w-]+(_\*)?", word) else ""
    return Rule(text, gadget, () if is_glob else (word,), word if is_path else "", source)


def _plain(name: str) -> str:
    """So that `run_command` is `RunCommand`."""
    return name.lower().replace("_", "")
