"""Run a program, say how it ended, and leave none of its processes behind."""

import asyncio
import marshal
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from midstream._core.errors import GadgetError
from midstream.gadgets._bubblewrap import Confinement
from midstream.gadgets._output import MAX_CHARACTERS, Output
from midstream.gadgets._progress import Progress
from midstream.gadgets._unattended import input_hint, shell_hint

_DRAIN_SECONDS = 0.5


class Launch(NamedTuple):
    """How a command is to be run."""

    argv: Sequence[str]
    cwd: Path
    timeout: float
    variables: dict[str, str]
    withheld: Sequence[str]  # The names of the variables that it does not get.
    confinement: Confinement
    mask: Callable[[str], str]  # Takes secrets out of its output. It may block.


class Command:
    """A program that has been started. Whoever makes one must `stop` it, even if it has ended."""

    def __init__(self, launch: Launch, id: str = "", progress: Callable[[str], None] | None = None) -> None:
        self.id, self.argv, self.started = id, launch.argv, time.monotonic()
        self._launch, self._is_stopped = launch, False
        self._process, pipe = _start(launch)
        self._progress = Progress(progress or (lambda text: None), launch.mask)
        self.output = Output(pipe, self._progress.add if progress else None)
        # A thread of its own, since long commands would use up the loop's few.
        waiter = ThreadPoolExecutor(1)
        self.exited = asyncio.wrap_future(waiter.submit(self._process.communicate))
        waiter.shutdown(wait=False)

    async def run(self, *, whole: bool) -> str:
        """Wait for its end. With `whole`, a success gives just its output."""
        try:
            try:
                await self._progress.follow(until=self.exited)
            finally:
                await self.stop()
            await self._progress.send()
        except asyncio.CancelledError as cancel:
            cancel.add_note(_under("The command was stopped.", self._launch.mask(self.output.take())))
            raise
        return await self.report(whole=whole, headed=not whole)

    async def stop(self) -> None:
        self._is_stopped |= not self.exited.done()
        try:
            self._process.terminate()
            await asyncio.wait([self.exited])
            # The command may have passed the pipe to a server that holds it for ever.
            await asyncio.wait([self.output.ended], timeout=_DRAIN_SECONDS)
        except asyncio.CancelledError:
            self._process.terminate()  # A second signal cuts the grace short.
            self.exited.cancel()
            raise
        finally:
            self.output.close()

    async def report(self, *, whole: bool, headed: bool = True, problem: str = "") -> str:
        """Its state and its new output, raised if it failed. With `whole`, none of the output may be lost."""
        if has_ended := self.exited.done():
            await self.stop()
        is_cut, output = self.output.is_cut, self.output.take()
        heading, failed = self._ending(output) if has_ended else ("Still running.", False)
        if whole and is_cut and not failed:
            raise GadgetError(
                f"{heading} Its output is over {MAX_CHARACTERS} characters, so a part is lost. "
                "Make it print less, or send the output to a file and read that."
            )
        if output:
            output = await asyncio.to_thread(self._launch.mask, output)
        if failed or problem:
            raise GadgetError(_under(f"{heading} {problem}".strip(), output))
        return _under(heading, output) if headed else output

    def _ending(self, output: str) -> tuple[str, bool]:
        """Words for how it ended, and whether that is a failure."""
        if self.exited.cancelled():
            return "Stopped.", False
        if not (report := self.exited.result()[0]):
            if self._is_stopped:  # Before the watcher had begun.
                return "Stopped.", False
            return "The process that watched the command died, so its outcome is unknown.", True
        status, ended = marshal.loads(report)
        if isinstance(status, str):
            raise cannot_run(self.argv, status)
        if status is None and self._is_stopped:
            return "Stopped.", False
        if status is None:
            advice = input_hint(output) or " Give a longer timeout, or run a server with background=true."
            return f"Timed out after {self._launch.timeout:g} s and was killed.{advice}", True
        heading = f"Exit status {status}." if status >= 0 else f"Killed by signal {-status}."
        if names := sorted(set(ended) - {"bwrap"}):
            heading += (
                f" Its background processes were ended ({', '.join(names)}): "
                "to keep one, run it with background=true and without &."
            )
        heading += shell_hint(self.argv, failed=status != 0)
        if status:
            heading += input_hint(output)
        if status and self._launch.withheld:
            heading += (
                f" These variables look like secrets, and were withheld: {', '.join(self._launch.withheld)}."
                " If it needs one, the user can name it in pass_env or --pass-env."
            )
        return heading, status != 0


def cannot_run(argv: Sequence[str], reason: object) -> GadgetError:
    return GadgetError(f"Cannot run {argv[0]!r}: {reason}.{shell_hint(argv, failed=True)}")


def _under(heading: str, output: str) -> str:
    return f"{heading}\n{output}" if output else f"{heading} No output."


def _start(launch: Launch) -> tuple["subprocess.Popen[bytes]", int]:
    """Start without awaiting anything, so that no cancel can fall between the start and the clean-up."""
    if os.name != "posix":
        raise GadgetError("RunCommand needs Linux, macOS or WSL.")
    prefix, placeholder, namespaces = launch.confinement
    supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_supervisor.py"))]
    orders = [str(os.getpid()), str(launch.timeout), placeholder, " ".join(map(str, namespaces))]
    reading, writing = os.pipe()
    try:
        process = subprocess.Popen(
            [*supervisor, *orders, *prefix, *launch.argv],
            cwd=launch.cwd,
            env=launch.variables | {"PWD": str(launch.cwd)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=writing,
            pass_fds=namespaces,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        os.close(reading)
        raise cannot_run(launch.argv, getattr(error, "strerror", None) or error) from None
    finally:
        os.close(writing)
    return process, reading
