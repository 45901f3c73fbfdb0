"""The five gadgets as a model sees them. Their docstrings are its instructions: keep them short and plain."""

import asyncio
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from midstream._core.errors import GadgetError, UsageError
from midstream._core.messages import GadgetCall
from midstream._gadget import Gadget, GadgetContext, gadget
from midstream.gadgets import _atomic, _changes, _command, _listing, _text
from midstream.gadgets._sandbox import confine, explained


class Workspace:
    """The file and command gadgets, confined to one folder. Iterating over it gives all five."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._folder = Path(os.path.realpath(root))
        if not self._folder.is_dir():
            raise UsageError(f"The workspace root {os.fspath(root)!r} is not a folder. Make it first.")
        self._bind()

    def _bind(self) -> None:
        self.ListDirectory = self.list_directory = gadget(
            self._list_directory, name="ListDirectory", idempotent=True
        )
        self.ReadFile = self.read_file = gadget(self._read_file, name="ReadFile", idempotent=True)
        self.WriteFile = self.write_file = gadget(self._write_file, name="WriteFile", exclusive=True)
        self.EditFile = self.edit_file = gadget(self._edit_file, name="EditFile", exclusive=True)
        self.RunCommand = self.run_command = gadget(self._run_command, name="RunCommand", exclusive=True)

    def _root(self) -> Path:
        return self._folder

    def __iter__(self) -> Iterator[Gadget[..., Any]]:
        return iter((self.ListDirectory, self.ReadFile, self.WriteFile, self.EditFile, self.RunCommand))

    def preview(self, call: GadgetCall) -> str | None:
        """The unified diff that a `WriteFile` or `EditFile` call would make; None for any other gadget.

        Nothing is written.

        Raises:
            GadgetError: If the call would fail.
        """
        plans: dict[str, Callable[..., _changes.Change]] = {
            "WriteFile": _changes.plan_write,
            "EditFile": _changes.plan_edit,
        }
        if call.gadget_name not in plans:
            return None
        root, writer = self._root(), getattr(self, call.gadget_name)
        try:
            keywords = writer._validate(writer._respell(call.parameters))
        except ValueError as error:
            raise GadgetError(str(error)) from None
        return _changes.unified_diff(root, plans[call.gadget_name](root, **keywords))

    def _list_directory(
        self, directory_path: str = ".", max_depth: Annotated[int, Field(ge=1, le=10)] = 2
    ) -> str:
        """List the files in a folder.

        Args:
            directory_path: The folder's relative path. The current one is ".".
            max_depth: How many levels to list, from 1 to 10.
        """
        root = self._root()
        with explained("list", directory_path):
            return _listing.list_directory(root, confine(root, directory_path), max_depth)

    def _read_file(
        self,
        file_path: str,
        start_line: Annotated[int, Field(ge=1)] = 1,
        end_line: Annotated[int | None, Field(ge=1)] = None,
    ) -> str:
        """Read a text file.

        Args:
            file_path: The file's relative path.
            start_line: The first line to read.
            end_line: The last line to read, if not the file's last.
        """
        with explained("read", file_path):
            return _text.read_page(confine(self._root(), file_path), start_line, end_line)

    async def _write_file(self, file_path: str, content: str) -> str:
        """Create a file, or replace all of it.

        Args:
            file_path: The file's relative path.
            content: All of its text.
        """
        return await _make(_changes.plan_write(self._root(), file_path, content), file_path)

    async def _edit_file(self, file_path: str, search: str, replace: str, replace_all: bool = False) -> str:
        """Change part of a file.

        Args:
            file_path: The file's relative path.
            search: The old text, copied from the file. It must occur only once.
            replace: The new text.
            replace_all: Change every exact occurrence.
        """
        change = await asyncio.to_thread(
            _changes.plan_edit, self._root(), file_path, search, replace, replace_all
        )
        return await _make(change, file_path)

    async def _run_command(
        self,
        argv: Annotated[list[str], Field(min_length=1)],
        cwd: str = ".",
        timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 120,
        *,
        context: GadgetContext,
    ) -> str:
        """Run a program and get its output. There is no shell.

        Args:
            argv: The program and its arguments, like ["git", "status"].
            cwd: The folder to run it in.
            timeout: Seconds until it is killed.
        """
        folder = confine(self._root(), cwd)
        with explained("run a command in", cwd):
            os.scandir(folder).close()
        return await _command.run(argv, folder, timeout, context.progress)


class WorkingDirectory(Workspace):
    """The workspace whose root is the working directory at each call."""

    def __init__(self) -> None:
        self._bind()

    def _root(self) -> Path:
        return Path.cwd()


async def _make(change: _changes.Change, file_path: str) -> str:
    with explained("write", file_path):
        await _atomic.write(change.path, change.data, change.previous)
    return change.report
