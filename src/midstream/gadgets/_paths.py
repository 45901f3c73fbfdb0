"""Keep paths inside a root folder, and match them against a user's rules."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from midstream._core.encoding import well_formed
from midstream._core.errors import GadgetError, UsageError
from midstream.gadgets._patterns import braced_glob_regex, linear


class PathSandboxException(GadgetError):
    """A path leads outside the folder that a gadget may use."""


def validate_path_is_within_cwd(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with its links resolved. It need not exist.

    Raises:
        PathSandboxException: If it leads outside the working directory.
    """
    resolved = resolve(root := Path.cwd(), path)
    if not resolved.is_relative_to(root):
        raise outside(root, path)
    return resolved


def outside(root: Path, path: str | os.PathLike[str]) -> PathSandboxException:
    given = os.fspath(path)
    return PathSandboxException(f"{given!r} is outside the working directory. Use a path inside {root}.")


def spelled(root: Path, path: str | os.PathLike[str]) -> Path:
    """The absolute path with its links as they are."""
    return Path(os.path.normpath(_joined(root, path)))


def resolve(root: Path, path: str | os.PathLike[str]) -> Path:
    try:
        resolved = Path(os.path.realpath(_joined(root, path)))
    except ValueError:
        raise PathSandboxException(f"{os.fspath(path)!r} is not a valid path.") from None
    # At a loop of links `realpath` gives up, and leaves any further link unresolved.
    if Path(os.path.realpath(resolved)) != resolved:
        raise outside(root, path)
    return resolved


def _joined(root: Path, path: str | os.PathLike[str]) -> Path:
    """Whoever writes `~/x` means the home folder, not a new folder named `~`."""
    return root / (os.path.expanduser(path) if Path(path).parts[:1] == ("~",) else path)  # noqa: PTH111


class PathGlobs:
    """Paths and globs, read as in a .gitignore: one with no slash holds at any depth below the root.

    A folder stands for all that is in it. A pattern may also be absolute, or start with `~/` or `../`.
    """

    def __init__(self, root: Path, patterns: Iterable[str], *, ignore_case: bool = False) -> None:
        parts = [_pattern_regex(root, pattern) for pattern in patterns]
        flags = "(?si)" if ignore_case else "(?s)"
        self._tests = [test for part in parts if (test := linear(f"{flags}^{part}(?:/|$)"))]

    def matches(self, path: str | os.PathLike[str]) -> bool:
        """`path` is absolute. Its links are not followed."""
        return any(test(well_formed(os.fspath(path)).replace(os.sep, "/")) for test in self._tests)


def _pattern_regex(root: Path, pattern: str) -> str:
    parts = Path(pattern).parts
    fixed = next((at for at, part in enumerate(parts) if re.search(r"[*?\[{]", part)), len(parts) - 1)
    if not pattern.strip() or "\0" in pattern or pattern.startswith("!"):
        raise UsageError(f"{pattern!r} is not a path or a glob. Write one like .env or config/*.yaml.")
    if not parts or parts[-1] in ("..", "~", os.sep):
        fixed = len(parts)
    # A file may be reached by way of its folder's link, or by the folder's real name.
    folders = {place(root, Path(*parts[:fixed])).as_posix().rstrip("/") for place in (spelled, resolve)}
    regex = f"(?:{'|'.join(re.escape(well_formed(folder)) for folder in folders)})"
    if rest := "/".join(parts[fixed:]):
        depth = "" if "/" in pattern.rstrip("/") else "(?:.*/)?"
        # The glob is also taken literally, for names such as app/[id]/page.tsx.
        regex += f"/{depth}(?:{braced_glob_regex(rest)}|{re.escape(rest)})"
    is_unclosed = any(rest.rfind(opening) > rest.rfind(closing) for opening, closing in ("[]", "{}"))
    if not linear(regex) or (is_unclosed and not os.path.lexists(spelled(root, pattern))):
        raise UsageError(f"{pattern!r} is not a valid glob. Write one like *.pem or config/**/*.yaml.")
    return regex


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Put the system's refusals in words for a model."""
    try:
        yield
    except FileNotFoundError:
        raise GadgetError(
            f"Cannot {action} {path!r}: it does not exist. List its folder to see what does."
        ) from None
    except NotADirectoryError:
        raise GadgetError(
            f"Cannot {action} {path!r}: it has a file where a folder is needed. Check the path."
        ) from None
    except OSError as error:
        raise GadgetError(f"Cannot {action} {path!r}: {error.strerror or error}.") from None
