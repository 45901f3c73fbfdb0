"""The line editor at a chat's prompt."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from midstream._cli.chat.mentions import completions
from midstream._cli.display.screen import Screen
from midstream._cli.folders import private_folder


class Cleared(Exception):
    """Ctrl-C while a message is being typed."""


class _Completer(Completer):
    def __init__(self, commands: Callable[[], Iterable[str]]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        yield from (
            Completion(name, -len(typed)) for name in self._commands() if typed and name.startswith(typed)
        )
        yield from (Completion(name, -replaced) for name, replaced in completions(typed))


def editor(screen: Screen, commands: Callable[[], Iterable[str]]) -> PromptSession[str]:
    history: History = InMemoryHistory()
    with suppress(OSError):  # the first save will say what is wrong with the folder
        file = private_folder() / "messages"
        file.touch(mode=0o600)
        history = FileHistory(file)
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("c-g", filter=~is_searching)(lambda event: event.current_buffer.open_in_editor())
    return PromptSession(
        multiline=True,
        history=history,
        key_bindings=keys,
        completer=_Completer(commands),
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_open_in_editor=True,
        tempfile_suffix=".md",
        output=create_output(screen.file),
        interrupt_exception=Cleared,
    )
