"""Run a program, keep a bounded part of its output, and leave none of its processes behind."""

import asyncio
import codecs
import os
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from midstream._core.credentials import KEY_VARIABLES
from midstream._core.errors import GadgetError

_HEAD_CHARACTERS = 10_000
_TAIL_CHARACTERS = 20_000
_PROGRESS_CHARACTERS = 4_000
_PROGRESS_SECONDS = 0.1
_GRACE_SECONDS = 0.5
_UNATTENDED = {
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",  # Or a script that is killed takes its output with it.
}


class _Output:
    """Reads a pipe as it fills. Memory, and the rate of progress reports, do not depend on how much comes."""

    def __init__(self, pipe: int, progress: Callable[[str], None]) -> None:
        self._pipe, self._progress = pipe, progress
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = self._unreported = ""
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self.ended = self._loop.create_future()
        self._loop.add_reader(pipe, self._read)

    def _read(self) -> None:
        data = os.read(self._pipe, 65_536)
        text = self._decoder.decode(data, final=not data)
        room = _HEAD_CHARACTERS - len(self._head)
        self._size += len(text)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-_TAIL_CHARACTERS:]
        self._unreported = (self._unreported + text)[-_PROGRESS_CHARACTERS:]
        if not data:
            self._loop.remove_reader(self._pipe)
            self.ended.set_result(None)
        elif not self._timer:
            self._report()

    def _report(self) -> None:
        text, self._unreported, self._timer = self._unreported, "", None
        if text:
            self._timer = self._loop.call_later(_PROGRESS_SECONDS, self._report)
            self._progress(text)

    def close(self) -> None:
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)
        if self._timer:
            self._timer.cancel()
        if self._unreported:
            self._progress(self._unreported)

    def under(self, heading: str) -> str:
        lost = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{lost} characters left out]\n" if lost else ""
        return f"{heading}\n{self._head}{gap}{self._tail}" if self._size else f"{heading} No output."


async def run(argv: list[str], cwd: Path, timeout: float, progress: Callable[[str], None]) -> str:
    if os.name != "posix":
        raise GadgetError("RunCommand needs Linux, macOS or WSL.")
    process, pipe = _start(argv, cwd)
    output = _Output(pipe, progress)
    # A thread of its own, since long commands would use up the loop's few.
    waiter = ThreadPoolExecutor(1)
    exited = asyncio.wrap_future(waiter.submit(process.wait))
    waiter.shutdown(wait=False)
    try:
        try:
            in_time, _ = await asyncio.wait([exited], timeout=timeout)
            if in_time:  # A child, such as a `tee`, may still be writing.
                await asyncio.wait([output.ended], timeout=_GRACE_SECONDS)
        finally:
            await _end_group(process.pid, [exited, output.ended])
    except asyncio.CancelledError as cancel:
        cancel.add_note(output.under("The command was stopped."))
        raise
    finally:
        output.close()

    if not in_time:
        raise GadgetError(
            output.under(f"Timed out after {timeout:g} s and was killed; a longer timeout may help.")
        )
    status = process.returncode
    report = output.under(f"Exit status {status}." if status >= 0 else f"Killed by signal {-status}.")
    if status:
        raise GadgetError(report)
    return report


def _start(argv: list[str], cwd: Path) -> tuple["subprocess.Popen[bytes]", int]:
    """Start without awaiting anything, so that no cancel can fall between the start and the clean-up."""
    environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    reading, writing = os.pipe()
    try:
        process = subprocess.Popen(
            argv,
            cwd=cwd,
            env=environment | _UNATTENDED | {"PWD": str(cwd)},
            stdin=subprocess.DEVNULL,
            stdout=writing,
            stderr=writing,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        os.close(reading)
        reason = getattr(error, "strerror", None) or error
        hint = (
            ' There is no shell: give each word as its own item, like ["ls", "-l"].' if " " in argv[0] else ""
        )
        raise GadgetError(f"Cannot run {argv[0]!r}: {reason}.{hint}") from None
    finally:
        os.close(writing)
    return process, reading


async def _end_group(group: int, signs: list["asyncio.Future[Any]"]) -> None:
    """Ask first, so that a program can remove its lock files. A further cancel cuts the grace short."""
    try:
        _signal(group, signal.SIGTERM)
        await asyncio.wait(signs, timeout=_GRACE_SECONDS)
    finally:
        _signal(group, signal.SIGKILL)
    # A process that left the group can hold the pipe for ever, so this wait has a limit too.
    await asyncio.wait(signs, timeout=_GRACE_SECONDS)


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
