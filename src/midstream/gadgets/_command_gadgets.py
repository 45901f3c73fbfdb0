"""The gadgets for commands. Their docstrings are a model's instructions: keep them short and plain."""

import asyncio
import math
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated

from pydantic import Field

from midstream._core.errors import GadgetError, UsageError
from midstream._gadget import GadgetContext
from midstream._gadget.context import Host
from midstream.gadgets import _bubblewrap, _unattended
from midstream.gadgets._access import Access, require_approval
from midstream.gadgets._background import BackgroundCommands, wait_for
from midstream.gadgets._command import Command, Launch
from midstream.gadgets._paths import explained

_COMMAND_SECONDS, _PATTERN_SECONDS, _READ_SECONDS = 120, 30, 1
_LINE_SECONDS = 0.05

Seconds = Annotated[float | None, Field(gt=0, allow_inf_nan=False)]


class CommandGadgets(ABC):
    """The half of `Workspace` that runs commands."""

    def __init__(self, bubblewrap: str | None, network: bool, pass_env: Sequence[str]) -> None:
        self._bubblewrap, self._network, self._pass_env = bubblewrap, network, pass_env
        self._kept: BackgroundCommands | None = None
        self._by_run: dict[AsyncExitStack, BackgroundCommands] = {}

    @abstractmethod
    def _access(self) -> Access: ...

    async def _run_command(
        self,
        argv: Annotated[list[str], Field(min_length=1)],
        cwd: str = ".",
        timeout: Seconds = None,
        background: bool = False,
        *,
        context: GadgetContext | None = None,
    ) -> str:
        """Run a program and get its output. There is no shell.

        Args:
            argv: The program and its arguments, like ["git", "status"].
            cwd: The folder to run it in.
            timeout: Seconds until it is killed: 120, unless in the background.
            background: Leave it running, as for a server.
        """
        host = context._host if context else None
        _unattended.check_not_an_editor(argv)
        commands = self._commands_of(host) if background else self._known_commands(host)
        timeout = timeout or (math.inf if background else _COMMAND_SECONDS)
        launch = await asyncio.to_thread(self._launch, argv, cwd, timeout, host, commands, background)
        if background and commands:
            id = commands._start(launch, host.call.invocation_id if host else "command")
            return id if host and host.in_script else f"Started in the background, with the id {id}."
        command = Command(launch, progress=context.progress if context else None)
        return await command.run(whole=bool(host and host.in_script))

    async def _read_command(
        self,
        id: str,
        until: str | None = None,
        timeout: Annotated[float | None, Field(ge=0, allow_inf_nan=False)] = None,
        *,
        context: GadgetContext | None = None,
    ) -> str:
        """Get a background command's state, and its new output.

        Args:
            id: The command's id.
            until: A regular expression. Wait for a line that matches it, and not for the command's end.
            timeout: The most seconds to wait: 30 with `until`, or else 1.
        """
        host = context._host if context else None
        command, problem = self._commands_of(host)._find(id), ""
        if timeout is None:
            timeout = _PATTERN_SECONDS if until else _READ_SECONDS
        if not until:
            await asyncio.wait([command.exited], timeout=timeout)
        elif not await wait_for(command, until, timeout):
            problem = f"No new line matched {until!r}{'' if command.exited.done() else f' in {timeout:g} s'}."
        elif not command.output.unread().endswith("\n"):  # The rest of the line, such as a port, may follow.
            await asyncio.wait([command.exited], timeout=_LINE_SECONDS)
        return await command.report(whole=bool(host and host.in_script), problem=problem)

    async def _stop_command(self, id: str, *, context: GadgetContext | None = None) -> str:
        """End a background command.

        Args:
            id: The command's id.
        """
        host = context._host if context else None
        command = self._commands_of(host)._find(id)
        await command.stop()
        try:
            return await command.report(whole=False)
        except GadgetError as failure:  # It had failed earlier. It has ended, which is what was asked.
            return str(failure)

    def _launch(
        self,
        argv: list[str],
        cwd: str,
        timeout: float,
        host: Host | None,
        commands: BackgroundCommands | None,
        background: bool,
    ) -> Launch:
        access, confinement = self._access(), _bubblewrap.Confinement()
        folder = access.locate(cwd, to_read=False)
        with explained("run a command in", cwd):
            os.scandir(folder).close()
            if program := self._bubblewrap:
                needs_one = background and not self._network
                loopback = commands._shared_loopback(program, make=needs_one) if commands else ()
                confinement = _bubblewrap.confinement(
                    program,
                    access.root,
                    folder,
                    hidden=access.hidden(),
                    network=self._network,
                    loopback=loopback,
                )
        variables, withheld = _unattended.environment(argv, self._pass_env)
        mask: Callable[[str], str] = str
        if host and host.by_model:
            caution = None if self._bubblewrap else access.caution_for_command(argv, cwd)
            require_approval(host, caution)
            approved: Sequence[Path] = caution.paths if caution else ()
            mask = access.mask(argv, cwd, withheld, approved)
        return Launch(argv, folder, timeout, variables, sorted(withheld), confinement, mask)

    @asynccontextmanager
    async def keep_commands(self) -> AsyncIterator[BackgroundCommands]:
        """Inside this block, background commands last from one run to the next. Leaving it ends them.

        Every run that uses the workspace meanwhile shares them, and must be on the same event loop.
        """
        if self._kept:
            raise UsageError(
                "This workspace is already keeping its commands. Use one block, or two workspaces."
            )
        commands = self._kept = BackgroundCommands()
        try:
            yield commands
        finally:
            self._kept = None
            await commands._close()

    def _known_commands(self, host: Host | None) -> BackgroundCommands | None:
        return self._kept or (self._by_run.get(host.cleanup) if host and host.cleanup else None)

    def _commands_of(self, host: Host | None) -> BackgroundCommands:
        if known := self._known_commands(host):
            return known
        if not (host and (cleanup := host.cleanup)):
            raise GadgetError(
                "A background command needs something to end it: an agent's run, "
                "or `async with workspace.keep_commands()`."
            )
        commands = self._by_run[cleanup] = BackgroundCommands()
        cleanup.callback(self._by_run.pop, cleanup)
        cleanup.push_async_callback(commands._close)
        return commands
