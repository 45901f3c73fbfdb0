"""Where set-up files are looked for, and which of them may be read unasked."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from midstream.gadgets._skills_header import read_markdown

_CODE = re.compile(r"^ *(```|~~~).*?(?:^ *\1|\Z)|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_MENTION = re.compile(r"(?<![^\s(])@([^\s)]+)")


class Project:
    """Its files may be a stranger's, so they can bring in nothing from outside it, and no secret."""

    def __init__(self, withholds: Callable[[Path], bool]) -> None:
        self.here, self.withholds = Path.cwd(), withholds
        self.folders = project_folders()
        self.root = self.folders[-1]

    def check(self, file: Path, *, is_personal: bool = False) -> None:
        """Raises `OSError` if the file may not be sent to the model."""
        target = Path(os.path.realpath(file))
        if not is_personal and not Path(os.path.realpath(target)).is_relative_to(self.root):
            raise OSError("it links to a file outside this project. Make it a copy")
        if is_personal and target.name == file.name and file.suffix.lower() == ".md":
            return
        if ".git" in map(str.lower, target.parts) or self.withholds(target):
            raise OSError("it leads to a file that is denied, or may hold secrets")

    def read(self, file: Path, *, is_personal: bool = False) -> str:
        self.check(file, is_personal=is_personal)
        return read_markdown(file)

    def name_of(self, file: Path) -> str:
        if file.is_relative_to(self.root):
            return Path(os.path.relpath(file, self.here)).as_posix()
        return f"~/{file.relative_to(home()).as_posix()}" if file.is_relative_to(home()) else str(file)


def project_folders() -> list[Path]:
    """From the working directory up to its repository's root."""
    folders = [Path.cwd(), *Path.cwd().parents]
    depth = next((n for n, folder in enumerate(folders) if os.path.lexists(folder / ".git")), 0)
    return folders[: depth + 1]


def home() -> Path:
    return Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111 (it does not raise)


def file_named(folder: Path, name: str) -> Path | None:
    """In any letter case."""
    with suppress(OSError):
        return min((path for path in folder.iterdir() if path.name.lower() == name.lower()), default=None)
    return None


def mentioned_files(text: str, folder: Path) -> Iterator[Path]:
    """The files that `text` names with an @, other than in code."""
    for name in dict.fromkeys(_MENTION.findall(_CODE.sub(" ", text))):
        with suppress(ValueError):
            spellings = (folder / os.path.expanduser(each) for each in (name, name.rstrip(".,;:!?")))  # noqa: PTH111
            if file := next(filter(os.path.isfile, spellings), None):
                yield Path(os.path.normpath(file))
