"""Commands that go on between calls, such as servers and watchers."""

import asyncio
import math
import os
import shutil
import threading
from collections import deque
from contextlib import suppress
from itertools import count

from midstream._core.errors import GadgetError
from midstream.gadgets._bubblewrap import open_loopback
from midstream.gadgets._command import Command, Launch, cannot_run
from midstream.gadgets._patterns import compile_search

MAX_RUNNING = 16
_MOST_ENDED = 32
_MOST_UNSEARCHED_READS = 200


class BackgroundCommands:
    """Those of one run, or of one `Workspace.keep_commands` block."""

    def __init__(self) -> None:
        self._commands: dict[str, Command] = {}
        self._loopback: tuple[int, ...] = ()
        self._loopback_lock = threading.Lock()
        self._is_closed = False

    @property
    def running(self) -> list[Command]:
        """Oldest first. Each has `id`, `argv` and `started`, which is a `time.monotonic()`."""
        return [command for command in self._commands.values() if not command.exited.done()]

    async def stop(self, id: str) -> None:
        await self._find(id).stop()

    async def stop_all(self) -> None:
        commands, self._commands = self._commands, {}
        await asyncio.gather(*(command.stop() for command in commands.values()))

    async def _close(self) -> None:
        self._is_closed = True
        try:
            await self.stop_all()
        finally:
            with self._loopback_lock:
                for descriptor in self._loopback:
                    os.close(descriptor)
                self._loopback = ()

    def _shared_loopback(self, bubblewrap: str, *, make: bool) -> tuple[int, ...]:
        """The network on which confined commands reach each other. Making it blocks."""
        with self._loopback_lock:
            if make and not (self._loopback or self._is_closed):
                self._loopback = open_loopback(bubblewrap)
            return self._loopback

    def _start(self, launch: Launch, call_id: str) -> str:
        if self._is_closed:
            raise GadgetError("Not run: the background commands have just been ended.")
        if len(running := self.running) >= MAX_RUNNING:
            ids = ", ".join(command.id for command in running)
            raise GadgetError(f"{MAX_RUNNING} commands are running, which is the limit. Stop one of: {ids}.")
        program = launch.argv[0]
        if not shutil.which(str(launch.cwd / program) if os.sep in program else program):
            raise cannot_run(launch.argv, "there is no such program")
        for ended in [each for each in self._commands.values() if each not in running][:-_MOST_ENDED]:
            self._commands.pop(ended.id).output.close()
        # A sub-agent's call, or a program's, may have the id of another.
        candidates = (f"{call_id}_{number}" if number > 1 else call_id for number in count(1))
        id = next(candidate for candidate in candidates if candidate not in self._commands)
        self._commands[id] = Command(launch, id)
        return id

    def _find(self, id: str) -> Command:
        if id not in self._commands:
            known = f"There are: {', '.join(self._commands)}." if self._commands else "Start it again."
            raise GadgetError(
                f"There is no background command {id!r}: each ends with its run, or at a pause. {known}"
            )
        return self._commands[id]


async def wait_for(command: Command, pattern: str, timeout: float) -> bool:
    """Whether a line of its unread output matches, before it ends or the time is up."""
    may_match, test = compile_search(pattern, math.inf)
    reads = deque([command.output.unread()], _MOST_UNSEARCHED_READS)
    woken = asyncio.Event()

    def watch(lines: str) -> None:
        reads.append(lines)
        woken.set()

    def matches(lines: str) -> bool:
        lines = lines.replace("\r", "\n")
        try:
            return may_match(lines) and any(map(test, lines.split("\n")))
        except TimeoutError:
            raise GadgetError("The pattern takes too long to match. Use a simpler one.") from None

    command.output.watchers.append(watch)
    try:
        # What has come already is searched however short the timeout is.
        if await asyncio.to_thread(matches, reads.popleft()):
            return True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while reads or not command.output.ended.done():
                    if not reads:
                        woken.clear()
                        await woken.wait()
                    lines = "\n".join(reads)
                    reads.clear()
                    if await asyncio.to_thread(matches, lines):
                        return True
                await asyncio.wait([command.exited])
        return False
    finally:
        command.output.watchers.remove(watch)
