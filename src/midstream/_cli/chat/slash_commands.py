"""What a line that begins with / or ! does."""

import os
import shlex
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from midstream import Agent, Image, UsageError
from midstream._cli.chat.mcp_prompts import McpPrompts
from midstream._cli.chat.mentions import Part, as_path
from midstream._cli.chat.saved import SavedChat
from midstream._cli.chat.session import Session
from midstream._cli.chat.undo import step
from midstream._cli.display.calls import diff_lines
from midstream._cli.display.recap import recent_turns
from midstream._cli.display.run_view import totals
from midstream._cli.display.tables import columns, gadget_rows
from midstream._cli.settings import load_image, model_of, parse_reasoning
from midstream._cli.text import counted, nearest, one_line
from midstream.gadgets import Workspace

_KEYS = {
    "@FILE": "Attach a file. Tab completes its name",
    "Alt-Enter": "Start a new line",
    "Ctrl-G": "Write the message in your editor",
    "Esc, Ctrl-C": "Stop the run and keep the chat",
    "Up, Ctrl-R": "Recall or search earlier messages",
}
_NAMES_ELSEWHERE = {
    "/rewind": "/undo",
    "/revert": "/undo",
    "/tools": "/gadgets",
    "/sessions": "/resume",
    "/chats": "/resume",
    "/status": "/cost",
    "/usage": "/cost",
    "/effort": "/reasoning",
    "/thinking": "/reasoning",
    "/jobs": "/ps",
    "/tasks": "/ps",
    "/reset": "/new",
    "/skills": "/help",
    "/login": "/mcp login",
}
_SHELL_SECONDS = 3_600
_CHATS_LISTED = 20

Command = Callable[[str], Awaitable[list[Part] | None]]  # from its argument to the prompt to send, if any


class SlashCommands:
    def __init__(self, session: Session, named_model: str | None) -> None:
        assert session.coding
        self._session, self._coding, self._named_model = session, session.coding, named_model
        self._screen, self._say = session.screen, session.screen.say
        self._prompts = McpPrompts(self._coding.servers)
        self._table: list[tuple[str, str, Command]] = [
            ("/diff", "Show what this chat has changed", self._diff),
            ("/undo", "Take back the last turn's changes", self._undo),
            ("/redo", "Put them back", self._redo),
            ("/plan [MESSAGE]", "Start or stop planning, in which nothing is changed", self._plan),
            ("/ps", "List the commands that run in the background", self._ps),
            ("/stop [ID]", "End one of them, or all", self._stop),
            ("/compact", "Replace old steps with a summary", self._compact),
            ("/resume [ID]", "List this folder's chats, or go on with one", self._resume),
            ("/new", "Start a new chat", self._new),
            ("/clear", "Clear the screen, and start a new chat", self._clear),
            ("/model [NAME]", "Show the model, or go on with another", self._model),
            ("/reasoning [EFFORT]", "Show or set how much it reasons", self._reasoning),
            ("/image FILE", "Attach an image to the next message", self._image),
            ("/gadgets", "List the gadgets", self._gadgets),
            ("/mcp [login|logout NAME]", "List the MCP servers, or log in to one", self._mcp),
            ("/cost", "Show the tokens and cost so far", self._cost),
            ("/help", "Show this", self._help),
            ("/exit", "Leave, as Ctrl-D does", self._exit),
            ("! COMMAND", "Run a command, and show the model its output", self._shell),
        ]
        self._built_in = {usage.split()[0]: command for usage, _, command in self._table}
        self._built_in["/quit"] = self._exit

    def names(self) -> list[str]:
        return list(dict.fromkeys((*self._built_in, *self._coding.setup.commands, *self._prompts.names())))

    async def obey(self, name: str, argument: str) -> list[Part] | None:
        """Gives the prompt that the command stands for, if it is a Markdown file or an MCP prompt."""
        if name in self._built_in:
            return await self._built_in[name](argument)
        if own := self._coding.setup.commands.get(name):
            return [own.expand(argument)]
        if ":" in name:
            await self._session.wait("asking the MCP servers", self._prompts.refresh())
        if name in self._prompts.names():
            return await self._session.wait("getting the prompt", self._prompts.expand(name, argument))
        hint = f"Use {_NAMES_ELSEWHERE[name]}." if name in _NAMES_ELSEWHERE else nearest(name, self.names())
        raise UsageError(f"There is no command {name}. {hint}")

    async def introduce(self) -> None:
        coding = self._coding
        self._say(f"{_model_name(self._session.agent)} in {Path.cwd()}")
        if coding.workspace.sandbox:
            self._say(
                f"Commands are confined, {'with' if coding.settings.network else 'without'} the network."
            )
        for line in coding.setup.banner():
            self._say(line)
        if servers := coding.servers.connections:
            await self._session.wait("asking the MCP servers", self._prompts.refresh())
            tools = (f"{name} ({counted(len(connection), 'tool')})" for name, connection in servers.items())
            self._say(f"MCP: {', '.join(tools)}.")
        await self._recap()

    async def _recap(self) -> None:
        saved = self._session.saved
        if messages := await saved.transcript():
            self._say(f"Continuing {saved.id} after {counted(len(messages), 'message')}.")
            self._screen.draw([*recent_turns(messages, self._screen), ""])

    async def _diff(self, _: str) -> None:
        session = self._session
        if lines := await session.wait("comparing", session.checkpoints.diff(session.saved.id)):
            self._screen.print(diff_lines(lines))
        else:
            self._say("No change is recorded for this chat.")

    async def _undo(self, _: str) -> None:
        session = self._session
        await step("undo", session.checkpoints, session.saved, self._screen, session.keyboard)

    async def _redo(self, _: str) -> None:
        session = self._session
        await step("redo", session.checkpoints, session.saved, self._screen, session.keyboard)

    async def _plan(self, message: str) -> None:
        session, coding = self._session, self._coding
        coding.is_planning = bool(message) or not coding.is_planning
        await session.use(str(session.agent.model))
        if coding.is_planning:
            self._say("Planning: the model can only read and search. /plan again lets it work.")
        else:
            self._say("Planning is over: the model can change files and run commands.")
        if message:
            session.keyboard.waiting.insert(0, message)

    async def _ps(self, _: str) -> None:
        rows = [
            (command.id, f"{time.monotonic() - command.started:,.0f}s", shlex.join(command.argv))
            for command in self._coding.background.running
        ]
        self._screen.print(columns(rows) if rows else "Nothing runs in the background.")

    async def _stop(self, id: str) -> None:
        background = self._coding.background
        chosen = [command for command in background.running if id in ("", command.id)]
        if not chosen:
            raise UsageError(f"{f'No command {id}' if id else 'Nothing'} runs in the background.")
        for command in chosen:
            await background.stop(command.id)
            self._say(f"Stopped {shlex.join(command.argv)}.")
            self._session.enclosed.append(f"I stopped the background command {command.id}.\n\n")

    async def _compact(self, _: str) -> None:
        session = self._session
        share = await session.wait("summing up the chat", session.saved.compact(session.agent))
        if share < 1:
            self._say(f"The model now reads {share:.0%} of what it did. The saved chat keeps it all.")
        else:
            self._say("There is nothing to shorten yet.")

    async def _resume(self, id: str) -> None:
        session = self._session
        if not id:
            rows = []
            async with aclosing(session.chats.listed()) as chats:
                async for chat in chats:
                    rows.append(chat.row())
                    if len(rows) == _CHATS_LISTED:
                        break
            self._screen.print(columns(rows) if rows else "This folder has no chats.")
            self._say("/resume ID goes on with one.")
            return
        saved = await session.chats.find(id)
        assert saved
        await session.use(self._named_model or saved.model or str(session.agent.model))
        await self._begin(saved)
        self._say(f"The model is {_model_name(session.agent)}.")
        await self._recap()

    async def _new(self, _: str) -> None:
        await self._begin(self._session.chats.new())
        self._say("This is a new chat.")

    async def _clear(self, _: str) -> None:
        self._screen.console.clear()
        await self._new("")

    async def _begin(self, saved: SavedChat) -> None:
        session = self._session
        if running := self._coding.background.running:
            self._say(f"Stopping {counted(len(running), 'background command')}.")
        await self._coding.background.stop_all()
        self._coding.policy.always.clear()
        session.saved, session.results, session.enclosed = saved, [], []

    async def _model(self, name: str) -> None:
        agent = await self._coding.on(name) if name else self._session.agent
        self._say(f"The model is {_model_name(agent)}.")
        self._session.agent = agent

    async def _reasoning(self, effort: str) -> None:
        session, coding = self._session, self._coding
        if effort:
            session.agent = session.agent.with_options(reasoning=parse_reasoning(effort))
            coding.settings = replace(coding.settings, reasoning=session.agent.reasoning)
        self._say(
            f"Reasoning is {'default' if session.agent.reasoning is None else session.agent.reasoning}."
        )

    async def _image(self, name: str) -> None:
        if not name:
            raise UsageError("Name a file or a URL: /image shot.png.")
        enclosed = self._session.enclosed
        enclosed.append(load_image(as_path(name)))
        self._say(f"The next message has {counted(sum(isinstance(p, Image) for p in enclosed), 'image')}.")

    async def _gadgets(self, _: str) -> None:
        self._screen.print(columns(gadget_rows(await self._coding.gadgets())))

    async def _mcp(self, argument: str) -> None:
        servers, wait = self._coding.servers, self._session.wait
        action, _, name = argument.partition(" ")
        if action == "login" and name:
            await wait("waiting for the login in your browser", servers.login(name))
            await wait("connecting", servers.retry(name))
        elif action == "logout" and name:
            self._say("Deleted its tokens." if await servers.logout(name) else "There was no login.")
            return
        elif argument:
            raise UsageError("Write /mcp, /mcp login NAME or /mcp logout NAME.")
        await wait("asking the MCP servers", self._prompts.refresh())
        rows = list(servers.problems.items())
        for name, connection in servers.connections.items():
            state = "connected" if connection.connected else "not connected: its next use tries again"
            rows.append(
                (name, ", ".join((state, counted(len(connection), "tool"), *self._prompts.names(name))))
            )
        self._screen.print(columns(rows) if rows else "There are no MCP servers. Add one with --mcp.")

    async def _cost(self, _: str) -> None:
        self._say(totals(self._session.results))

    async def _help(self, _: str) -> None:
        own = [
            (f"{name} {command.hint}".rstrip(), command.description)
            for name, command in self._coding.setup.commands.items()
            if name not in self._built_in
        ]
        rows = [(usage, summary) for usage, summary, _ in self._table]
        self._screen.print(columns([*rows, *_KEYS.items()]))
        if own := [*own, *self._prompts.help()]:
            self._screen.print()
            self._screen.print(columns((one_line(usage, 40), one_line(text, 80)) for usage, text in own))

    async def _exit(self, _: str) -> None:
        raise EOFError

    async def _shell(self, command: str) -> None:
        """It is the user's own, so neither the rules nor the sandbox apply. The model reads its output."""
        parameters = {"argv": [os.environ.get("SHELL") or "sh", "-c", command], "timeout": _SHELL_SECONDS}
        result = await self._session.wait(
            "running",
            Workspace(Path.cwd(), pass_env=self._coding.settings.pass_env).RunCommand.invoke(parameters),
        )
        self._say(result.text.replace("\r\n", "\n").rstrip())
        self._session.enclosed.append(f"I ran `{command}`:\n{result.text}\n\n")


def _model_name(agent: Agent) -> str:
    model = model_of(agent)
    return f"{model.provider}:{model.name}"
