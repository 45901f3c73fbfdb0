"""The chat: read a message, run it, and read the next."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle
from rich.text import Text

from midstream import Agent, Hook, Image, MidstreamError, Request, UsageError
from midstream._cli.agent.system_prompt import project_notes
from midstream._cli.chat.mentions import Part, as_path, completions, mentioned
from midstream._cli.chat.saved import SavedChat, private_folder, recent_chats
from midstream._cli.chat.session import COMMAND, Session
from midstream._cli.display.calls import diff_lines
from midstream._cli.display.run_view import RunView, totals
from midstream._cli.listings import columns, gadget_rows
from midstream._cli.process.lifecycle import Code
from midstream._cli.settings import load_image
from midstream._cli.text import counted, nearest, visible
from midstream.gadgets import Workspace

T = TypeVar("T")

_HELP = {
    "@FILE": "Attach a file. Tab completes its name",
    "!COMMAND": "Run a command, and show the model its output",
    "/diff": "Show what the gadgets changed",
    "/undo": "Take back the last turn's changes",
    "/compact": "Replace old steps with a summary",
    "/resume [ID]": "List this folder's chats, or go on with one",
    "/new": "Start a new chat",
    "/clear": "Clear the screen, and start a new chat",
    "/model [NAME]": "Show the model, or go on with another",
    "/image FILE": "Attach an image to the next message",
    "/gadgets": "List the gadgets",
    "/cost": "Show the tokens and cost so far",
    "/help": "Show this",
    "/exit": "Leave, as Ctrl-D does",
    "Alt-Enter": "Start a new line",
    "Ctrl-G": "Write the message in your editor",
    "Esc, Ctrl-C": "Stop the run and keep the chat",
    "Up, Ctrl-R": "Recall or search earlier messages",
}
_COMMANDS = [entry.split()[0] for entry in _HELP if entry.startswith("/")]
_NOT_COVERED = "What commands changed is not covered."
_SHELL_SECONDS = 3_600


class Chat:
    def __init__(self, session: Session, images: list[Image], named_model: str | None) -> None:
        self._session = session
        self._named_model = named_model  # by a flag or a variable
        self._enclosed: list[Part] = [*images]  # goes before the next message
        self._may_go_on = False
        self._print: Callable[..., None] = session.screen.print

    async def converse(self) -> Code:
        await self._introduce()
        self._say("/help lists the commands. Ctrl-D leaves.")
        editor, keyboard = _editor(self._session), self._session.keyboard
        while True:
            self._print()
            try:
                if keyboard.waiting:
                    message = keyboard.waiting.pop(0)
                    self._print(Text(f"> {visible(message)}"))
                else:
                    draft, keyboard.draft = keyboard.draft, ""
                    message = await editor.prompt_async(
                        default=draft, handle_sigint=False, set_exception_handler=False
                    )
                await self._handle(message.strip("\n").rstrip())
            except _Cleared:
                pass
            except EOFError:
                return Code.DONE
            except MidstreamError as error:
                self._print(Text(visible(str(error)), "red"))

    async def _introduce(self) -> None:
        session = self._session
        self._say(f"{await _model_name(session.agent)} in {Path.cwd()}")
        if session.workspace.sandbox:
            self._say(
                f"Commands are confined, {'with' if session.settings.network else 'without'} the network."
            )
        if notes := project_notes():
            self._say(f"Following {', '.join(notes)}.")
        if messages := session.saved.transcript.messages:
            last = next((message.text for message in reversed(messages) if message.text.strip()), "")
            ending = f"Continuing after {counted(len(messages), 'message')}: {' '.join(last[:300].split())}"
            self._print(Text(visible(ending), "dim", no_wrap=True, overflow="ellipsis"))

    async def _handle(self, message: str) -> None:
        may_go_on, self._may_go_on = self._may_go_on, False
        if command := COMMAND.fullmatch(message):
            self._may_go_on = may_go_on
            await self._obey(command[1].lower(), command[2])
        elif may_go_on and message.lower() in ("", "y", "yes"):
            await self._turn([])
        elif message and not (may_go_on and message.lower() in ("n", "no")):
            try:
                files = mentioned(message)
            except UsageError:
                keyboard = self._session.keyboard  # it is to be mended, not typed again
                keyboard.draft = f"{message} {keyboard.draft}".rstrip()
                raise
            if files:
                self._say(f"Attached {', '.join(files)}.")
            self._session.workspace.turn += 1
            await self._turn([*files.values(), message])

    async def _turn(self, prompt: list[Part]) -> None:
        self._print()
        enclosed, self._enclosed = self._enclosed, []
        await self._session.turn([*enclosed, *prompt])
        if self._session.results[-1].stop_reason == "max_steps":
            self._may_go_on = True
            self._say(f"Go on for {counted(self._session.agent.max_steps, 'more step')}? (y)es · (n)o")

    async def _obey(self, command: str, argument: str) -> None:
        session = self._session
        match command:
            case "!":
                await self._shell(argument)
            case "/diff":
                lines = list(session.workspace.diff())
                self._print(diff_lines(lines))
                self._say(_NOT_COVERED if lines else f"The gadgets have changed nothing. {_NOT_COVERED}")
            case "/undo":
                await self._undo()
            case "/compact":
                await self._compact()
            case "/resume" if argument:
                saved = SavedChat.resumed(argument)
                session.agent = await session.agent_on(
                    self._named_model or saved.model or str(session.agent.model)
                )
                self._begin(saved)
                await self._introduce()
            case "/resume":
                rows = recent_chats()
                self._print(columns(rows) if rows else "This folder has no chats.")
                self._say("/resume ID goes on with one.")
            case "/new" | "/clear":
                if command == "/clear":
                    session.screen.console.clear()
                self._begin(SavedChat())
                self._say("This is a new chat.")
            case "/model":
                agent = await session.agent_on(argument) if argument else session.agent
                self._say(f"The model is {await _model_name(agent)}.")
                session.agent = agent
            case "/image":
                if not argument:
                    raise UsageError("Name a file or a URL: /image shot.png.")
                self._enclosed.append(load_image(as_path(argument)))
                images = sum(isinstance(part, Image) for part in self._enclosed)
                self._say(f"The next message has {counted(images, 'image')}.")
            case "/gadgets":
                self._print(columns(gadget_rows(session.agent.gadgets)))
            case "/cost":
                self._say(totals(session.results))
            case "/help":
                self._print(columns(_HELP.items()))
            case "/exit" | "/quit":
                raise EOFError
            case _:
                raise UsageError(f"There is no command {command}. {nearest(command, _COMMANDS)}")

    def _begin(self, saved: SavedChat) -> None:
        session = self._session
        session.saved, session.rules.always, session.results = saved, [], []
        session.workspace.forget()
        self._enclosed, self._may_go_on = [], False

    async def _shell(self, command: str) -> None:
        """It is the user's own, so neither the rules nor the sandbox apply."""
        argv = ["cmd", "/c"] if os.name == "nt" else [os.environ.get("SHELL") or "sh", "-c"]
        parameters = {"argv": [*argv, command], "timeout": _SHELL_SECONDS}
        result = await self._wait("running", Workspace(Path.cwd()).RunCommand.invoke(parameters))
        self._say(result.text.rstrip())
        self._enclosed.append(f"I ran `{command}`:\n{result.text}\n\n")

    async def _undo(self) -> None:
        problems = await self._session.workspace.undo()
        for name, problem in problems.items():
            self._say(f"Left {name} as it is: {problem}." if problem else f"Took back the changes to {name}.")
        if undone := [name for name, problem in problems.items() if not problem]:
            self._enclosed.append(f"I took back your latest changes to {', '.join(undone)}.\n\n")
        self._say(_NOT_COVERED if problems else f"There is nothing to undo. {_NOT_COVERED}")

    async def _compact(self) -> None:
        saved = self._session.saved
        before = len(saved.history.to_json())
        agent = self._session.agent.with_options(summarize=True)
        history = await self._wait("summing up the chat", agent.compact(saved.history))
        if (after := len(history.to_json())) >= before:
            self._say("There is nothing to shorten yet.")
            return
        saved.keep(saved.transcript, history)
        self._say(f"The model now reads {after / before:.0%} of what it did. The saved chat keeps it all.")

    async def _wait(self, status: str, work: Awaitable[T]) -> T:
        session, task = self._session, asyncio.ensure_future(work)
        shown = RunView(session.screen, session.keyboard, status=status)
        try:
            async with session.attended(shown, lambda _: False, task.cancel):
                return await task
        except asyncio.CancelledError:
            if (chat := asyncio.current_task()) and chat.cancelling():
                raise
            raise UsageError("Interrupted.") from None

    def _say(self, text: str) -> None:
        self._print(Text(visible(text), "dim"))


class _Cleared(Exception):
    """Ctrl-C while a message is being typed."""


class _Completer(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        yield from (Completion(name, -len(typed)) for name in _COMMANDS if typed and name.startswith(typed))
        yield from (Completion(name, -replaced) for name, replaced in completions(typed))


def _editor(session: Session) -> PromptSession[str]:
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
        [("bold" if session.screen.console.no_color else "bold ansicyan", "> ")],
        multiline=True,
        history=history,
        key_bindings=keys,
        completer=_Completer(),
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_open_in_editor=True,
        tempfile_suffix=".md",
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
