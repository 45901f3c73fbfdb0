"""The chat: read a message, run it, and read the next."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle
from rich.text import Text

from midstream import Agent, Hook, Image, MidstreamError, Request, UsageError
from midstream._cli.listings import columns, gadget_rows
from midstream._cli.process import Code
from midstream._cli.saved import SavedChat, private_folder
from midstream._cli.session import Session
from midstream._cli.settings import load_image
from midstream._cli.text import counted, nearest, visible
from midstream._cli.transcript import totals

_HELP = {
    "/model [NAME]": "Show the model, or go on with another",
    "/image FILE": "Attach an image to the next message",
    "/gadgets": "List the gadgets",
    "/cost": "Show the tokens and cost so far",
    "/new": "Start a new chat",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
    "Alt-Enter": "Start a new line",
    "Ctrl-C": "Stop the run and keep the chat",
    "Up, Ctrl-R": "Recall or search earlier messages",
}
_COMMANDS = [entry.split()[0] for entry in _HELP if entry.startswith("/")]
# A message may begin with a path, such as /etc/hosts.
_COMMAND = re.compile(r"(/\w+)(?: +(.*))?")


class Chat:
    def __init__(self, session: Session, images: list[Image]) -> None:
        self._session = session
        self._images = images
        self._print: Callable[..., None] = session.screen.print

    async def converse(self) -> Code:
        self._say(f"{await _model_name(self._session.agent)} in {Path.cwd()}")
        if messages := self._session.saved.history.messages:
            last = next((message.text for message in reversed(messages) if message.text.strip()), "")
            ending = f"Continuing after {counted(len(messages), 'message')}: {' '.join(last[:300].split())}"
            self._print(Text(visible(ending), "dim", no_wrap=True, overflow="ellipsis"))
        self._say("/help lists the commands. Ctrl-D leaves.")
        editor = _editor(self._session)
        while True:
            self._print()
            try:
                message = await editor.prompt_async(handle_sigint=False, set_exception_handler=False)
                await self._handle(message.strip("\n").rstrip())
            except _Cleared:
                pass
            except EOFError:
                return Code.DONE
            except MidstreamError as error:
                self._print(Text(visible(str(error)), "red"))

    async def _handle(self, message: str) -> None:
        if command := _COMMAND.fullmatch(message):
            await self._obey(command[1].lower(), command[2] or "")
        elif message:
            images, self._images = self._images, []
            self._print()
            await self._session.turn([*images, message])

    async def _obey(self, command: str, argument: str) -> None:
        session = self._session
        match command:
            case "/model":
                agent = session.agent.with_model(argument) if argument else session.agent
                self._say(f"The model is {await _model_name(agent)}.")
                session.agent = agent
            case "/image":
                if not argument:
                    raise UsageError("Name a file or a URL: /image shot.png.")
                self._images.append(load_image(argument.strip("'\"")))
                self._say(f"The next message has {counted(len(self._images), 'image')}.")
            case "/gadgets":
                self._print(columns(gadget_rows(session.agent.gadgets)))
            case "/cost":
                self._say(totals(session.results))
            case "/new":
                session.saved, session.always, session.results, self._images = SavedChat(), set(), [], []
                self._say("This is a new chat.")
            case "/help":
                self._print(columns(_HELP.items()))
            case "/exit" | "/quit":
                raise EOFError
            case _:
                raise UsageError(f"There is no command {command}. {nearest(command, _COMMANDS)}")

    def _say(self, text: str) -> None:
        self._print(Text(visible(text), "dim"))


class _Cleared(Exception):
    """Ctrl-C while a message is being typed."""


class _Commands(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        return (Completion(name, -len(typed)) for name in _COMMANDS if typed and name.startswith(typed))


def _editor(session: Session) -> PromptSession[str]:
    history: History = InMemoryHistory()
    with suppress(OSError):  # the first save will say what is wrong with the folder
        file = private_folder() / "messages"
        file.touch(mode=0o600)
        history = FileHistory(file)
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    return PromptSession(
        [("bold" if session.screen.console.no_color else "bold ansicyan", "> ")],
        multiline=True,
        history=history,
        key_bindings=keys,
        completer=_Commands(),
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(session.screen.file),
        interrupt_exception=_Cleared,
    )


async def _model_name(agent: Agent) -> str:
    """Begin a run and stop it before its request, so that a wrong name or a missing key shows at once."""
    names = []

    class Probe(Hook):
        def before_request(self, request: Request) -> None:
            names.append(f"{request.model.provider}:{request.model.name}")
            raise _Cleared

    with suppress(_Cleared):
        await agent.with_options(hooks=[Probe()]).run("Never sent.")
    return names[0]
