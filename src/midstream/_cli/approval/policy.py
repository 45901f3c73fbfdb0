"""Which calls run unasked, which are denied, and which need a person."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from midstream import Gadget, GadgetCall, GadgetResult, Hook
from midstream._cli.approval.command_line import CommandLine
from midstream._cli.approval.rules import Always, Rule, globs
from midstream._cli.folders import own_folders
from midstream.gadgets import Workspace
from midstream.gadgets._access import Caution
from midstream.gadgets._paths import PathGlobs

_WRITERS = ("WriteFile", "EditFile")
_LONGEST_PATH = 4_096


@dataclass(frozen=True)
class Question:
    """A person must decide. `always` is what they may allow from now on, if anything."""

    always: Always | None = None
    warning: str = ""
    instead: str = "neither --yes nor --allow covers it"  # why it is denied if nobody is there


class Policy(Hook):
    _judges_scripts = False  # but each of their calls, so a script still starts while it is written

    def __init__(self, workspace: Workspace, allowed: list[Rule], denied: list[Rule], *, yes: bool) -> None:
        self.always: set[Always] = set()  # for one chat
        self.workspace, self._allowed, self._denied, self._yes = workspace, allowed, denied, yes
        self._allowed_paths = PathGlobs(Path.cwd(), globs(allowed))
        self._denied_paths = [
            (rule, PathGlobs(Path.cwd(), [rule.path], ignore_case=True)) for rule in denied if rule.path
        ]
        self._built_in: set[str] = set()

    def require_matches(self, gadgets: list[str]) -> None:
        for rule in (*self._allowed, *self._denied):
            rule.require_match(gadgets)

    def denies_gadget(self, name: str) -> bool:
        return any(rule.names(name) for rule in self._denied)

    def is_built_in(self, call: GadgetCall) -> bool:
        """A user's gadget of the same name may give its parameters any meaning."""
        return call.gadget_name in self._built_in

    def guarded(self, gadget: Gadget) -> Gadget:
        """The gadget, asking for approval only where no rule gives it."""
        is_built_in = any(gadget.execute == own.execute for own in self.workspace)
        if is_built_in:
            self._built_in.add(gadget.name)
        asks_as_it_is = gadget.read_only or gadget.name == "StopCommand"
        is_allowed = self._yes or any(rule.names(gadget.name) for rule in self._allowed)
        if asks_as_it_is if is_built_in else not (gadget.needs_approval and is_allowed):
            return gadget

        def needs_approval(parameters: dict[str, Any]) -> bool:
            call = GadgetCall(gadget.name, parameters, "")
            return bool(self.workspace.caution(call) or self.question(call, is_built_in=is_built_in))

        return gadget.with_options(needs_approval=needs_approval)

    def before_call(self, call: GadgetCall) -> GadgetResult | None:
        if rule := self._denying(call):
            return call.outcome("denied", f"The user denied this call: their rules forbid {rule.text}.")
        return None

    def approve(self, call: GadgetCall) -> bool | None:
        """For an agent with no terminal: what a person must decide pauses the run."""
        return None if self.question(call, is_built_in=self.is_built_in(call)) else True

    def question(self, call: GadgetCall, *, is_built_in: bool) -> Question | None:
        """What to ask about a call that needs approval. None if it may run."""
        line = CommandLine.of(call.parameters) if is_built_in and call.gadget_name == "RunCommand" else None
        caution = self.workspace.caution(call)  # also for a sub-agent's gadget of the same name
        if caution and caution.kind == "secret":
            is_named = line and any(_names_all(rule, line, caution.paths) for rule in self._allowed)
            return None if is_named else _about_secrets(caution.paths)
        if not is_built_in and (
            secrets := [*filter(self.workspace.withholds, _paths_among(call.parameters))]
        ):
            return _about_secrets(secrets)
        if self._yes or (line and self.workspace.sandbox):
            return None
        if caution:
            return self._outside(caution.paths[-1], str(caution))

        changes = is_built_in and (not line.only_reads if line else call.gadget_name in _WRITERS)
        paths = self._paths(call) if changes else []
        if warning := next(filter(None, map(_why_protected, paths)), None):
            return Question(warning=warning)
        always = Always.of(call, is_command=bool(line))
        is_allowed = (
            always in self.always
            or (is_built_in and self.workspace.sandbox)
            or any(rule.names(call.gadget_name) or (line and rule.begins(line)) for rule in self._allowed)
            or (not line and paths and all(map(self._allowed_paths.matches, paths)))
        )
        return None if is_allowed else Question(always)

    def _paths(self, call: GadgetCall) -> list[Path]:
        to_be_made = CommandLine.of(call.parameters).paths() if call.gadget_name == "RunCommand" else []
        return [*self.workspace.paths(call), *to_be_made]

    def _outside(self, path: Path, warning: str) -> Question | None:
        if any(always.folder and path.is_relative_to(always.folder) for always in self.always):
            return None
        folder = path if os.path.isdir(path) else path.parent  # noqa: PTH112
        is_too_wide = Path.cwd().is_relative_to(folder) or Path.home().is_relative_to(folder)
        return Question(None if is_too_wide else Always(folder=folder), warning)

    def _denying(self, call: GadgetCall) -> Rule | None:
        line = CommandLine.of(call.parameters) if call.gadget_name == "RunCommand" else None
        for rule in self._denied:
            if rule.names(call.gadget_name) or (line and rule.command and line.runs(rule.command)):
                return rule
        if not self._denied_paths:
            return None
        paths = self._paths(call) if self.is_built_in(call) else _paths_among(call.parameters)
        return next((rule for rule, denied in self._denied_paths if any(map(denied.matches, paths))), None)


def _about_secrets(paths: Sequence[Path]) -> Question:
    warning = str(Caution("secret", tuple(paths))).replace(f"{Path.cwd()}{os.sep}", "")
    return Question(warning=warning, instead="it would read a file of secrets that no --allow names")


def _names_all(rule: Rule, line: CommandLine, paths: Iterable[Path]) -> bool:
    """As `--allow "cat .env"` does."""
    words = (os.path.expanduser(word) for word in rule.command[1:])  # noqa: PTH111 (it does not raise)
    named = {os.path.realpath(Path(line.folder, word)) for word in words}
    return rule.begins(line) and named.issuperset(map(os.path.realpath, paths))


def _paths_among(parameters: dict[str, Any]) -> list[Path]:
    """For a gadget that is not ours, such as an MCP server's: its parameters that name a file."""
    values = [
        item for value in parameters.values() for item in (value if isinstance(value, list) else [value])
    ]
    texts = [value for value in values if isinstance(value, str) and len(value) < _LONGEST_PATH]
    return [
        Path(place(text))
        for text in texts
        if os.path.lexists(text)
        for place in (os.path.abspath, os.path.realpath)
    ]


def _why_protected(path: Path) -> str | None:
    """A change here could later run a command, or grant an approval."""
    if ".git" in (part.lower() for part in path.parts):
        return "This is under .git, where a file can make git run a command."
    if any(map(path.is_relative_to, own_folders())):
        return "This is in midstream's own config or data."
    return None
