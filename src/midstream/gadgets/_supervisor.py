"""A script that runs one command, and then ends every process that the command started.

It is a process of its own so that it still does so when the program that started it is blocked or killed.
Standard error is the command's output. Standard output takes the report: the exit status (None for a stop
or a timeout, or why it could not start), and the names of the processes that had to be ended.
It imports little, and nothing of this package, because every command waits for it to start.
"""

# ruff: noqa: PTH103, PTH106, PTH123, PTH208
import marshal
import os
import signal
import sys
import time
from contextlib import suppress

assert sys.platform != "win32"

_GRACE_SECONDS = 0.5
_TICK_SECONDS = 0.05
_PR_SET_CHILD_SUBREAPER = 36
_WAKERS = {signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM}


def supervise(parent: int, timeout: float, argv: list[str]) -> tuple[int | str | None, list[str]]:
    try:
        command = os.posix_spawnp(
            argv[0],
            argv,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
        )
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", None) or str(error), []
    status, deadline = None, time.monotonic() + timeout
    while status is None and os.getppid() == parent and _sleep(deadline):
        status = _reap().get(command)
    if status is not None:
        _wait(command)  # A child, such as a `tee`, may still be writing.
    left = _signal(command, signal.SIGTERM)  # Ask first, so that a program can remove its lock files.
    _wait(command)
    deadline = time.monotonic() + _GRACE_SECONDS  # Another user's process cannot be killed.
    while _signal(command, signal.SIGKILL) and time.monotonic() < deadline:
        _sleep(deadline)
    return status, left


def _sleep(deadline: float) -> bool:
    """Wait for the next tick or exit. False if the time is up, or a stop was asked for."""
    return signal.sigwait(_WAKERS) != signal.SIGTERM and time.monotonic() < deadline


def _wait(command: int) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while _descendants(command) and _sleep(deadline):
        pass


def _reap() -> dict[int, int]:
    """The statuses of the children that have exited. The key 0 is there if any other still runs."""
    statuses: dict[int, int] = {}
    with suppress(ChildProcessError):
        while 0 not in statuses:
            pid, status = os.waitpid(-1, os.WNOHANG)
            statuses[pid] = os.waitstatus_to_exitcode(status) if pid else 0
    return statuses


def _signal(command: int, number: int) -> list[str]:
    found = _descendants(command)
    for pid in found:
        with suppress(OSError):
            os.kill(pid, number)
    return list(found.values())


def _descendants(command: int) -> dict[int, str]:
    children: dict[int, list[tuple[int, str]]] = {}
    has_children = 0 in _reap()
    if sys.platform != "linux":
        # Orphans go to init here, so they are known only by the command's session.
        with os.popen("exec /bin/ps -A -o pid= -o ppid= -o ucomm=") as table:
            for pid, parent, name in (row.split(None, 2) for row in table):
                with suppress(OSError):
                    if (session := os.getsid(int(pid))) != os.getpid():
                        owner = os.getpid() if session == command else int(parent)
                        children.setdefault(owner, []).append((int(pid), name.strip()))
    elif has_children:
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", errors="replace") as file:
                name, _, fields = file.read().partition("(")[2].rpartition(")")
                children.setdefault(int(fields.split()[1]), []).append((int(pid), name))
    found = children.pop(os.getpid(), [])
    for each, _ in found:
        found += children.pop(each, [])
    return dict(found)


def main(parent: str, timeout: str, placeholder: str, namespaces: str, *argv: str) -> None:
    """`placeholder`, unless empty, is a folder that must exist while the command runs.

    `namespaces` lists the descriptors of those that the command must be in.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _WAKERS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
    if sys.platform == "linux":
        import ctypes

        # Orphans now come to this process, so none can leave its tree.
        libc = ctypes.CDLL(None, use_errno=True)
        libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        for descriptor in map(int, namespaces.split()):
            if libc.setns(descriptor, 0):
                reason = f"cannot join the sandbox's network ({os.strerror(ctypes.get_errno())})"
                os.write(1, marshal.dumps((reason, [])))
                return
            os.close(descriptor)
    held = None
    if placeholder:
        import fcntl

        with suppress(OSError):  # The sandbox then refuses to start.
            os.makedirs(placeholder, 0o500, exist_ok=True)
            fcntl.flock(held := os.open(placeholder, os.O_RDONLY), fcntl.LOCK_SH)
    report = supervise(int(parent), float(timeout), list(argv))
    if held is not None:
        with suppress(OSError):  # Another command may still need it, and will remove it.
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rmdir(placeholder)
    os.write(1, marshal.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
