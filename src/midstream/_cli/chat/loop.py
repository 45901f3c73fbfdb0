"""The chat: read a message, run it, and read the next."""

import os

from rich.text import Text

from midstream import MidstreamError, UsageError
from midstream._cli.chat.editor import Cleared, editor
from midstream._cli.chat.mentions import Part, mentioned
from midstream._cli.chat.session import Session
from midstream._cli.chat.slash_commands import SlashCommands
from midstream._cli.chat.steering import COMMAND
from midstream._cli.process.lifecycle import Code
from midstream._cli.text import counted, visible

_MEANT_AS_COMMANDS = ("exit", "quit", ":q", "clear")


class Chat:
    def __init__(self, session: Session, named_model: str | None) -> None:
        """`named_model` is that of a flag or a variable, which a resumed chat's own does not replace."""
        self._session, self._screen = session, session.screen
        self._commands = SlashCommands(session, named_model)
        self._stopped_short: str | None = None  # the chat whose last turn used up its steps

    async def converse(self) -> Code:
        session, screen, keyboard = self._session, self._screen, self._session.keyboard
        await self._commands.introduce()
        screen.say("/help lists the commands. Ctrl-D leaves.")
        line_editor = editor(screen, self._commands.names)
        while True:
            screen.print()
            if running := session.background_line():
                screen.say(f"{running} · /ps, /stop")
            label = "plan> " if session.is_planning else "> "
            try:
                if keyboard.waiting:
                    message = keyboard.waiting.pop(0)
                    screen.print(Text(f"{label}{visible(message)}"))
                else:
                    draft, keyboard.draft = keyboard.draft, ""
                    style = "bold" if screen.console.no_color else "bold ansicyan"
                    message = await line_editor.prompt_async(
                        [(style, label)], default=draft, handle_sigint=False, set_exception_handler=False
                    )
                await self._handle(message.strip("\n").rstrip())
            except Cleared:
                pass
            except EOFError:
                return Code.DONE
            except MidstreamError as error:
                screen.say(str(error), "red")

    async def _handle(self, message: str) -> None:
        may_go_on = self._stopped_short == self._session.saved.id
        command = COMMAND.fullmatch(message)
        if command and (command[1].lower() in self._commands.names() or not os.path.isfile(command[1])):  # noqa: PTH113
            if prompt := await self._commands.obey(command[1].lower(), command[2]):
                await self._turn(prompt, message)
        elif may_go_on and message.lower() in ("", "y", "yes"):
            await self._turn([], "")
        elif may_go_on and message.lower() in ("n", "no"):
            self._stopped_short = None
        elif message.lower() in _MEANT_AS_COMMANDS:
            self._screen.say("That was not sent. /exit leaves, and /clear starts a new chat.")
        elif message:
            await self._turn([*self._attachments(message), message], message)

    def _attachments(self, message: str) -> list[Part]:
        try:
            files = mentioned(message)
        except UsageError:
            keyboard = self._session.keyboard  # it is to be mended, not typed again
            keyboard.draft = f"{message} {keyboard.draft}".rstrip()
            raise
        if files:
            self._screen.say(f"Attached {', '.join(files)}.")
        return list(files.values())

    async def _turn(self, prompt: list[Part], typed: str) -> None:
        session, self._stopped_short = self._session, None
        self._screen.print()
        await session.turn(prompt, typed)
        if session.results[-1].stop_reason == "max_steps":
            self._stopped_short = session.saved.id
            self._screen.say(f"Go on for {counted(session.agent.max_steps, 'more step')}? (y)es · (n)o")
