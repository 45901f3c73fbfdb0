"""The gadgets as a model sees them. Their docstrings are its instructions: keep them short and plain."""

import asyncio
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from midstream._core.checks import check_function, check_kind, check_number
from midstream._core.encoding import well_formed
from midstream._core.errors import GadgetError, UsageError
from midstream._core.media import Document, Image
from midstream._core.messages import GadgetCall
from midstream._gadget import Gadget, GadgetContext, gadget
from midstream._gadget.context import Host
from midstream.gadgets import _atomic, _bubblewrap, _changes, _listing, _search, _seen, _text
from midstream.gadgets._access import Access, Caution, require_approval
from midstream.gadgets._command_gadgets import CommandGadgets
from midstream.gadgets._paths import explained, resolve, spelled

_MOST_PREVIEWS = 1_000
_FOOTER_CHARACTERS = 400
_COMMAND_CHARACTERS = 30_000  # What a model is sent of a command's output. `ReadResult` has the rest.
_PLANS: dict[str, Callable[..., _changes.Change]] = {
    "WriteFile": _changes.plan_write,
    "EditFile": _changes.plan_edit,
}
_PATH_PARAMETERS = {
    "ListDirectory": "directory_path",
    "SearchFiles": "path",
    "ReadFile": "file_path",
    "WriteFile": "file_path",
    "EditFile": "file_path",
    "RunCommand": "cwd",
}


class _Preview(NamedTuple):
    invocation_id: str
    file: tuple[Path, int]  # Its path, and the version that the diff was made from.


class Workspace(CommandGadgets):
    """The file and command gadgets, confined to one folder. Iterating over it gives them all.

    Args:
        root: The folder.
        sandbox: Confine commands too, with bubblewrap. Raises `UsageError` where that cannot be done.
        network: Let confined commands use the network.
        page_size: The most characters that a read or a search gives at once.
        is_secret: Given a file's absolute path, whether it holds secrets, beside those that are known.
        allow_read: Paths and globs that need no approval: files of secrets by name, and places outside.
        deny: Paths and globs that no gadget may read or change.
        ask_outside: Reading outside the folder needs approval, and is not refused.
        pass_env: Variables that commands get although they look like secrets. `*` is a wildcard.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        sandbox: bool = False,
        network: bool = False,
        page_size: int = _text.MAX_PAGE_CHARACTERS,
        is_secret: Callable[[Path], bool] | None = None,
        allow_read: Iterable[str | os.PathLike[str]] = (),
        deny: Iterable[str | os.PathLike[str]] = (),
        ask_outside: bool = False,
        pass_env: Iterable[str] = (),
    ) -> None:
        for name, switch in {"sandbox": sandbox, "network": network, "ask_outside": ask_outside}.items():
            check_kind(name, switch, bool, "True or False")
        check_number("page_size", page_size, whole=True, optional=False)
        check_function("is_secret", is_secret)
        folder = Path(os.path.realpath(root))
        if not folder.is_dir():
            raise UsageError(f"The workspace root {os.fspath(root)!r} is not a folder. Make it first.")
        self.page_size = page_size
        self._rule = Access(
            folder,
            allow_read=_strings("allow_read", allow_read),
            deny=_strings("deny", deny),
            ask_outside=ask_outside,
            is_secret=is_secret,
        )
        names = _strings("pass_env", pass_env)
        if any(not name or "=" in name for name in names):
            raise UsageError("pass_env takes the names of variables, such as GITHUB_TOKEN, with no values.")
        super().__init__(_bubblewrap.find_bubblewrap(folder) if sandbox else None, network, names)
        self._previews: dict[int, _Preview] = {}  # Of the calls that have yet to run.
        # For each file last read with `encoding`, the codec that was named and the Unicode one it overruled.
        self._encodings: dict[Path, tuple[str, str | None]] = {}

        self.ListDirectory = self.list_directory = gadget(
            self._list_directory,
            name="ListDirectory",
            read_only=True,
            needs_approval=ask_outside and self._asks("ListDirectory"),
        )
        self.SearchFiles = self.search_files = gadget(
            self._search_files, name="SearchFiles", read_only=True, needs_approval=self._asks("SearchFiles")
        )
        self.ReadFile = self.read_file = gadget(
            self._read_file, name="ReadFile", read_only=True, needs_approval=self._asks("ReadFile")
        )
        self.WriteFile = self.write_file = gadget(self._write_file, name="WriteFile", exclusive=True)
        self.EditFile = self.edit_file = gadget(
            self._edit_file, name="EditFile", exclusive=True, needs_approval=self._asks("EditFile")
        )
        run = gadget(self._run_command, name="RunCommand", exclusive=True)
        if sandbox:
            limits = "It can write only here and in /tmp, not to .git. Files of secrets are hidden."
            offline = "" if network else " There is no network, but it can reach background commands."
            run = run.with_options(description=f"{run.description} {limits}{offline}")
        else:
            run = run.with_options(needs_approval=self._asks("RunCommand"))
        self.RunCommand = self.run_command = run
        self.ReadCommand = self.read_command = gadget(self._read_command, name="ReadCommand", read_only=True)
        self.StopCommand = self.stop_command = gadget(self._stop_command, name="StopCommand", exclusive=True)
        for each in (self.RunCommand, self.ReadCommand, self.StopCommand):
            each._result_limit = _COMMAND_CHARACTERS

    @property
    def sandbox(self) -> bool:
        """Whether commands are confined."""
        return self._bubblewrap is not None

    def _access(self) -> Access:
        return self._rule

    def _root(self) -> Path:
        return self._access().root

    def __iter__(self) -> Iterator[Gadget[..., Any]]:
        yield from (self.ListDirectory, self.SearchFiles, self.ReadFile, self.WriteFile, self.EditFile)
        yield from (self.RunCommand, self.ReadCommand, self.StopCommand)

    def withholds(self, path: str | os.PathLike[str]) -> bool:
        """Whether a file is denied, or holds secrets and no rule names it. Links are followed."""
        try:
            return self._access().withholds(path)
        except GadgetError:
            return True

    def caution(self, call: GadgetCall) -> Caution | None:
        """Why a call needs a person's approval: it would show a file of secrets, or read outside the root."""
        with suppress(GadgetError):  # The call will fail, and say why.
            return self._caution(call.gadget_name, self._keywords(call))
        return None

    def paths(self, call: GadgetCall) -> list[Path]:
        """The absolute paths that a call names, as written and resolved. For a command, those that exist."""
        with suppress(GadgetError):
            keywords, root = self._keywords(call), self._root()
            name = keywords.get(_PATH_PARAMETERS[call.gadget_name], ".")
            if call.gadget_name == "RunCommand":
                return self._access().named_by(keywords["argv"], name)
            return list(dict.fromkeys([spelled(root, name), resolve(root, name)]))
        return []

    def preview(self, call: GadgetCall) -> str | None:
        """The unified diff that a `WriteFile` or `EditFile` call would make; None for any other gadget.

        It is for a person to see. Nothing is written. If something else then changes the file before the
        call runs, the call fails.

        Raises:
            GadgetError: If the call would fail.
        """
        if call.gadget_name not in _PLANS:
            return None
        keywords = self._keywords(call)
        try:
            change = self._plan(call.gadget_name, keywords)
        except GadgetError:
            if self.caution(call):  # The error may quote the file, and callers pass it to the model.
                return None
            raise
        self._previews[_key(keywords)] = _Preview(call.invocation_id, (change.path, change.previous.version))
        for denied in list(self._previews)[:-_MOST_PREVIEWS]:
            self._previews.pop(denied, None)
        return well_formed(_changes.unified_diff(self._root(), change))

    def _keywords(self, call: GadgetCall) -> dict[str, Any]:
        if call.gadget_name not in _PATH_PARAMETERS:
            raise GadgetError(f"{call.gadget_name} takes no path.")
        callee: Gadget[..., Any] = getattr(self, call.gadget_name)
        try:
            return callee._validate(callee._respell(call.parameters))
        except ValueError as error:
            raise GadgetError(str(error)) from None

    def _caution(self, name: str, keywords: dict[str, Any]) -> Caution | None:
        access, path = self._access(), keywords.get(_PATH_PARAMETERS[name], ".")
        if name == "RunCommand":
            return None if self.sandbox else access.caution_for_command(keywords["argv"], path)
        if name in _PLANS:
            access.locate(path, to_read=False)
        # An edit's result quotes its file.
        shows_content = name in ("ReadFile", "EditFile") or bool(keywords.get("pattern"))
        return access.caution_for_read(path, shows_content=shows_content)

    def _asks(self, name: str) -> Callable[[dict[str, Any]], bool]:
        def needs_approval(keywords: dict[str, Any]) -> bool:
            with suppress(GadgetError):  # The call will fail, and say why.
                return self._caution(name, keywords) is not None
            return False

        return needs_approval

    def _readable(self, name: str, host: Host | None, *, shows_content: bool) -> Path:
        access = self._access()
        if host and host.by_model:
            require_approval(host, access.caution_for_read(name, shows_content=shows_content))
        return access.locate(name, to_read=True)

    def _plan(self, writer: str, keywords: dict[str, Any]) -> _changes.Change:
        root, name = self._root(), keywords["file_path"]
        path = self._access().locate(name, to_read=False)
        if self.sandbox and (
            ".git" in map(str.casefold, path.relative_to(root).parts)
            or any(map(path.is_relative_to, _bubblewrap.protected(root)))
        ):
            raise GadgetError(f"Cannot change {name!r}: the sandbox keeps it read-only.")
        return _PLANS[writer](path, self._named_codec, **keywords)

    async def _change(self, writer: str, context: GadgetContext | None, **keywords: Any) -> str:
        host, name = context._host if context else None, keywords["file_path"]
        preview = self._previews.pop(_key(keywords), None)

        def planned() -> tuple[_changes.Change, bool]:
            if host and host.by_model:
                require_approval(host, self._caution(writer, keywords))
            change = self._plan(writer, keywords)
            return change, not (host and host.by_model) or _seen.has_seen(host, change)

        change, is_seen = await asyncio.to_thread(planned)
        before = change.path, change.previous.version
        is_reviewed = host and preview and host.approved and preview.invocation_id == host.call.invocation_id
        with explained("write", name):
            if preview and preview.file != before:
                raise OSError("it changed after its diff was shown, so nothing was written. Read it again")
            if writer == "WriteFile" and not (is_seen or is_reviewed or change.data == change.previous.data):
                raise OSError(_seen.why_unseen(change))
            await _atomic.write(change.path, change.data, change.previous)
        if is_seen or writer == "WriteFile":
            _seen.note_written(host, change.data)
        # Several calls on one file may all have been previewed before the first of them ran.
        after = change.path, _atomic.Snapshot(data=change.data).version
        self._previews.update(
            {
                key: other._replace(file=after)
                for key, other in list(self._previews.items())
                if other.file == before
            }
        )
        return change.report

    def _named_codec(self, path: Path, data: bytes) -> str | None:
        """The encoding named at the last read, unless the file has since been turned into Unicode."""
        named, overruled = self._encodings.get(path, ("", None))
        return named if named and _text.unicode_codec_of(data) in (None, overruled) else None

    def _room(self, host: Host | None) -> int:
        """The size of a page. It must reach the model uncut, or the file would never count as seen."""
        limit = host.result_limit if host else None
        return min(self.page_size, max(limit - _FOOTER_CHARACTERS, 1)) if limit else self.page_size

    def _list_directory(
        self,
        directory_path: str = ".",
        max_depth: Annotated[int, Field(ge=1, le=10)] = 2,
        *,
        context: GadgetContext | None = None,
    ) -> str:
        """List the files in a folder.

        Args:
            directory_path: The folder's relative path. The current one is ".".
            max_depth: How many levels to list, from 1 to 10.
        """
        host, root = context._host if context else None, self._root()
        with explained("list", directory_path):
            top = self._readable(directory_path, host, shows_content=False)
            whole = bool(host and host.in_script)
            return _listing.list_directory(
                root if top.is_relative_to(root) else top, top, max_depth, whole=whole
            )

    def _search_files(
        self,
        pattern: str | None = None,
        path: str = ".",
        glob: str | None = None,
        *,
        context: GadgetContext | None = None,
    ) -> str:
        """Find lines in files, or files by name.

        Args:
            pattern: A regular expression. Without it, files are listed.
            path: The folder or file to search.
            glob: Only files like this, such as "*.py".
        """
        host, access = context._host if context else None, self._access()
        room = None if host and host.in_script else self.page_size
        with explained("search", path):
            top = self._readable(path, host, shows_content=bool(pattern))
            named = {str(file): partial(self._named_codec, file) for file in list(self._encodings)}
            return _search.search(
                access.root, top, pattern, glob, room=room, withholds=access.file_test(), named=named
            )

    def _read_file(
        self,
        file_path: str,
        start_line: Annotated[int, Field(ge=1)] = 1,
        end_line: Annotated[int | None, Field(ge=1)] = None,
        encoding: str | None = None,
        *,
        context: GadgetContext | None = None,
    ) -> str | Image | Document:
        """Read a text file, picture or PDF.

        Args:
            file_path: The file's relative path.
            start_line: The first line to read.
            end_line: The last line to read, if not the file's last.
            encoding: Only if the letters came out wrong.
        """
        host = context._host if context else None
        whole = bool(host and host.in_script)
        path = self._readable(file_path, host, shows_content=True)
        with explained("read", file_path), _text.open_regular(path) as file:
            data = file.read(_text.MAX_FILE_BYTES + 1)
            if media := _text.media_in(data, path):
                _seen.note_read(host, data, 1, None)
                return media
            if encoding:
                self._encodings[path] = _text.named_codec(encoding, data), _text.unicode_codec_of(data)
            else:
                self._encodings.pop(path, None)
            codec = self._named_codec(path, data) or _text.codec_of(data)
            is_huge = len(data) > _text.MAX_FILE_BYTES
            room = _text.MAX_FILE_BYTES if whole else self._room(host)
            page = _text.read_page(file if is_huge else io.BytesIO(data), codec, start_line, end_line, room)
            if whole and page.is_cut:
                raise OSError(f"it is over {room} characters. Read it in parts, with start_line and end_line")
            if problem := not encoding and "\ufffd" in page.text and _text.undecodable(data, codec):
                if whole:
                    raise OSError(problem)
                return f"{page.text}\n[Encoding: {problem}.]"
        if not is_huge:
            _seen.note_read(host, data, start_line, page.last)
        return page.text if whole else page.text + _text.encoding_note(codec)

    async def _write_file(self, file_path: str, content: str, *, context: GadgetContext | None = None) -> str:
        """Create a file, or replace all of it.

        Args:
            file_path: The file's relative path.
            content: All of its text.
        """
        return await self._change("WriteFile", context, file_path=file_path, content=content)

    async def _edit_file(
        self,
        file_path: str,
        search: str,
        replace: str,
        replace_all: bool = False,
        *,
        context: GadgetContext | None = None,
    ) -> str:
        """Change part of a file.

        Args:
            file_path: The file's relative path.
            search: The old text, copied from the file. It must occur only once.
            replace: The new text.
            replace_all: Change every exact occurrence.
        """
        return await self._change(
            "EditFile", context, file_path=file_path, search=search, replace=replace, replace_all=replace_all
        )


class WorkingDirectory(Workspace):
    """The workspace whose root is the working directory at each call."""

    def __init__(self) -> None:
        super().__init__(os.sep)

    def _access(self) -> Access:
        return Access(Path.cwd())


def _strings(option: str, values: Iterable[str | os.PathLike[str]]) -> list[str]:
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else None
    if items is None or not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError(f"{option} must be a list of strings; got {type(values).__name__}.")
    return [os.fspath(item) for item in items]


def _key(keywords: dict[str, Any]) -> int:
    """Tells calls apart by their parameters, whether or not `replace_all` was left to its default."""
    return hash(frozenset(({"replace_all": False} | keywords).items()))
