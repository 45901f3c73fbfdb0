"""Run a command with nobody at its keyboard: its variables, and hints for what then goes wrong."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath

from midstream._core.errors import GadgetError
from midstream.gadgets._secrets import is_secret_variable

_SETTINGS = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER"), "cat"),
    # An editor that succeeded would accept a message or a plan that nobody has seen.
    **dict.fromkeys(("EDITOR", "VISUAL", "HGEDITOR", "SVN_EDITOR", "KUBE_EDITOR", "SUDO_EDITOR"), "false"),
    **dict.fromkeys(("GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "GH_EDITOR", "JJ_EDITOR"), "false"),
    # With no terminal, these would ask for a password in a window.
    **dict.fromkeys(("SSH_ASKPASS", "SUDO_ASKPASS"), "false"),
    **dict.fromkeys(("SSH_ASKPASS_REQUIRE", "GCM_INTERACTIVE"), "never"),
    "GIT_ASKPASS": "",
    "GPG_TTY": "",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PYTHONUNBUFFERED": "1",  # Or a script that is killed takes its output with it.
}
# Git would let these variables overrule `git -c core.editor=true`.
_GIT_OPTIONS = {"GIT_EDITOR": "core.editor=", "GIT_SEQUENCE_EDITOR": "sequence.editor="}
_EDITORS = ("vi", "vim", "nvim", "gvim", "nano", "pico", "emacs", "micro", "hx", "gedit", "kate")
_WAITING_EDITORS = ("code", "cursor", "subl", "zed")
_BATCH_OPTION = re.compile(r"--?(version|help|batch|script|headless)|-[eE]s?|-c|\+.*q.*")
_EDITOR_HINT = (
    " Nobody can use an editor here. Give the text in an option, such as -m or --no-edit, or use EditFile."
    " For git to keep its own text, put env GIT_EDITOR=true before it."
)
_PASSWORD_HINT = " Nobody can type a password here. Ask the user to log in, or to run this command."
_WANTED_AN_EDITOR = re.compile(r"(?i)editor\b.{0,80}\bfalse\b|\bfalse\b.{0,80}(edit|exit)|edit(ing)? failed")
_WANTED_A_PASSWORD = re.compile(
    r"(?im)terminal prompts disabled|(terminal|password|tty) is required|no tty present|/dev/tty|askpass"
    r"|permission denied \(.{0,80}(password|publickey)|no password supplied|pinentry"
    r"|^.{0,80}pass(word| ?phrase).{0,80}: ?$|GetPassWarning"
)
_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|[12&]?>(&[12]|>?[\w./-]*)|<|\$[A-Z_]+|`.+`")
_SHELL_PROGRAM = re.compile(r"cd|export|source|\w+=.*|.*[\s|;].*", re.DOTALL)
_SHELL_WORD = re.compile(r";|~(/.*)?|\$[\w{(].*|[\w./-]*\*[\w./*-]*")


def environment(argv: Sequence[str], pass_env: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The variables that a command gets, and the secret ones that are withheld from it."""
    passed = {name for name in os.environ if any(fnmatchcase(name, pattern) for pattern in pass_env)}
    withheld = {
        name: value
        for name, value in os.environ.items()
        if name not in passed and is_secret_variable(name, value)
    }
    variables = {name: value for name, value in os.environ.items() if name not in withheld}
    variables |= {name: value for name, value in _SETTINGS.items() if name not in passed}
    for name, option in _GIT_OPTIONS.items():
        if any(option in word.lower() for word in argv):
            variables.pop(name, None)
    return variables, withheld


def check_not_an_editor(argv: Sequence[str]) -> None:
    program, options = PurePath(argv[0]).name, argv[1:]
    waits = program in _WAITING_EDITORS and not {"-w", "--wait"}.isdisjoint(options)
    if waits or (program in _EDITORS and not any(map(_BATCH_OPTION.fullmatch, options))):
        raise GadgetError(f"Not run: nobody can use the editor {program} here. Use ReadFile and EditFile.")


def input_hint(output: str) -> str:
    """For a command that failed."""
    end = output[-2_000:]
    if _WANTED_AN_EDITOR.search(end):
        return _EDITOR_HINT
    return _PASSWORD_HINT if _WANTED_A_PASSWORD.search(end) else ""


def shell_hint(argv: Sequence[str], failed: bool) -> str:
    """An operator is hardly ever meant as a word. The other signs count only when the command failed."""
    words = argv[3:] if argv[1:2] == ["-c"] else argv  # A script may hold anything.
    suspect = _SHELL_PROGRAM.fullmatch(argv[0]) or any(map(_SHELL_WORD.fullmatch, words))
    if any(map(_SHELL_OPERATOR.fullmatch, words)) or (failed and suspect):
        return ' There is no shell: give each word as its own item, or use ["sh", "-c", "..."].'
    return ""
