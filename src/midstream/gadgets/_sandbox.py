"""Keep paths inside a root folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from midstream._core.errors import GadgetError


class PathSandboxException(GadgetError):
    """A path leads outside the folder that a gadget may use."""


def validate_path_is_within_cwd(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with its links resolved. It need not exist.

    Raises:
        PathSandboxException: If it leads outside the working directory.
    """
    return confine(Path.cwd(), path)


def confine(root: Path, path: str | os.PathLike[str]) -> Path:
    given = os.fspath(path)
    try:
        resolved = Path(os.path.realpath(root / given))
    except ValueError:
        raise PathSandboxException(f"{given!r} is not a valid path.") from None
    # At a loop of links `realpath` gives up, and leaves any further link unresolved.
    settled = Path(os.path.realpath(resolved)) == resolved
    # Whoever writes `~/x` means the home folder, not a new folder named `~`.
    if not settled or not resolved.is_relative_to(root) or Path(given).parts[:1] == ("~",):
        raise PathSandboxException(f"{given!r} is outside the working directory. Use a path inside {root}.")
    return resolved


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
