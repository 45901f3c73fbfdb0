"""Confine a command with the system's bubblewrap."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from midstream._core.errors import GadgetError, UsageError
from midstream.gadgets._text import read_bytes

# The system's services listen in these, so a command gets empty ones of its own.
_TMP, _RUN = _PRIVATE = Path("/tmp"), Path("/run")
# Without --cap-drop, root could mount everything writable again.
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc")

# It stands in for each secret file. A device there would make `git diff` fail.
_HIDDEN_FILE = Path(__file__).with_name("_hidden.txt")


class Confinement(NamedTuple):
    prefix: tuple[str, ...] = ()  # What goes before the command.
    placeholder: str = ""  # A folder to make for the command's time, so that it can be mounted on.
    namespaces: tuple[int, ...] = ()  # Descriptors of those to enter first.


def find_bubblewrap(root: Path) -> str:
    """The program's path, once it has been seen to work."""
    if sys.platform != "linux":
        raise UsageError("The sandbox needs Linux and bubblewrap. Use WSL, a container or a virtual machine.")
    program = shutil.which("bwrap")
    if not program or Path(program).resolve().is_relative_to(root):  # A command could replace that one.
        raise UsageError("The sandbox needs bubblewrap. Install it on the system: apt install bubblewrap.")
    trial = subprocess.run([program, *_ISOLATION, program, "--version"], capture_output=True, check=False)
    if trial.returncode:
        raise UsageError(
            f"bubblewrap cannot confine commands here ({' '.join(os.fsdecode(trial.stderr).split())}). "
            "Allow it to make user namespaces, in AppArmor, sysctl or the container's settings."
        )
    return os.path.realpath(program)


def open_loopback(program: str) -> tuple[int, ...]:
    """Make a network with only a loopback, for commands to share. It lasts while its descriptors are open."""
    isolation = ["--unshare-user", "--unshare-net", "--ro-bind", "/", "/"]
    argv = [program, *isolation, "/bin/sh", "-c", "echo $$; read line"]
    with subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env={}
    ) as holder:
        assert holder.stdout
        answer = os.fsdecode(holder.stdout.readline()).strip()
        if not answer.isdigit():
            raise OSError(f"the sandbox's network could not be made ({answer})")
        return tuple(os.open(f"/proc/{answer}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net"))


def confinement(
    program: str, root: Path, cwd: Path, *, hidden: Iterable[Path], network: bool, loopback: tuple[int, ...]
) -> Confinement:
    """With a `loopback`, the network that the command shares is that one."""
    words: list[str | Path] = [program, *_ISOLATION, *["--share-net"] * (network or bool(loopback))]
    for private in filter(Path.is_dir, _PRIVATE):
        words += ["--tmpfs", private]
    # What a command needs from them is put back, in /tmp with the project or environment around it.
    programs = [Path(os.path.normpath(folder)) for folder in os.get_exec_path()]
    needed = [root, *_own_code(), *programs, Path("/etc/resolv.conf").resolve()]
    shown = {Path(*path.parts[:3]) for path in needed if _TMP in path.parents}
    shown |= {path for path in needed if _RUN in path.parents}
    for path in sorted(shown):
        words += ["--ro-bind-try", path, path]
    kept = sorted(protected(root))
    # A mount cannot be renamed, so no repository can be moved away and another put in its place.
    for folder in sorted({root, *(each for path in kept for each in path.parents if root in each.parents)}):
        words += ["--bind", folder, folder]
    for path in kept:
        words += ["--ro-bind", path, path]

    def is_visible(path: Path) -> bool:
        return bool({root, *shown} & {*path.parents}) or not {*_PRIVATE} & {*path.parents}

    for socket in filter(is_visible, _sockets()):
        words += ["--ro-bind", os.devnull, socket]
    secrets = {path for path in hidden if is_visible(path) and all(map(_can_enter, path.parents))}
    for path in sorted(path for path in secrets if secrets.isdisjoint(path.parents)):
        words += (
            ["--tmpfs", path, "--remount-ro", path] if path.is_dir() else ["--ro-bind", _HIDDEN_FILE, path]
        )
    words += ["--setenv", "TMPDIR", "/tmp", "--chdir", cwd, "--"]
    git = root / ".git"
    is_absent = not git.exists() or git.stat().st_mode & 0o777 == 0o500  # Another's placeholder.
    return Confinement(tuple(map(str, words)), str(git) if is_absent else "", loopback)


def protected(root: Path) -> set[Path]:
    """What must not be changed from inside, because git or this program later runs it unconfined."""
    found = {root / ".git", *_own_code()}
    # A folder that cannot be listed may hide a repository.
    for folder, folders, files in os.walk(root, onerror=lambda error: found.add(Path(error.filename))):
        if ".git" in folders or ".git" in files:
            git = Path(folder, ".git")
            if git.is_symlink():
                raise GadgetError(f"The sandbox cannot protect {git}, a link. Make it a `gitdir:` file.")
            store = _pointed_to(git, "gitdir: ")
            found.update([git, store, _pointed_to(store / "commondir", "")])
            folders[:] = [name for name in folders if name != ".git"]
    return {path for path in found if root in path.parents and (path.exists() or path == root / ".git")}


def _pointed_to(file: Path, label: str) -> Path:
    """The folder that one of git's pointer files names; `file` itself if it is not one."""
    with suppress(OSError, ValueError):
        return Path(os.path.realpath(file.parent / os.fsdecode(read_bytes(file)).removeprefix(label).strip()))
    return file


def _own_code() -> list[Path]:
    return [Path(place).resolve() for place in (sys.prefix, sys.base_prefix, Path(__file__).parents[1])]


def _sockets() -> Iterator[Path]:
    """The sockets that are bound now. A read-only mount does not keep a command from connecting to one."""
    rows = [row.split(maxsplit=7) for row in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()]
    for path in {Path(os.path.realpath(row[7])) for row in rows if len(row) == 8 and row[7].startswith("/")}:
        with suppress(OSError):
            if path.is_socket() and all(map(_can_enter, path.parents)):
                yield path


def _can_enter(folder: Path) -> bool:
    """By its mode alone, since root has no privilege inside."""
    if sys.platform == "win32":
        return False
    status = folder.stat()
    in_group = status.st_gid in (os.getgid(), *os.getgroups())
    return status.st_uid == os.getuid() or bool(status.st_mode & (0o010 if in_group else 0o001))
