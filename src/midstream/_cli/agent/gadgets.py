"""Where the command line's gadgets come from: the built-ins, a user's files and modules, and MCP servers."""

import importlib
import re
import sys
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from midstream import Agent, Gadget, UsageError
from midstream._cli.agent.mcp_servers import connected
from midstream._cli.settings import Settings, names_a_file
from midstream._cli.text import nearest
from midstream.gadgets import WebSearch, Workspace


@asynccontextmanager
async def open_gadgets(settings: Settings, workspace: Workspace) -> AsyncIterator[tuple[Gadget, ...]]:
    """The gadgets. Inside the block, what they print goes to standard error."""
    with redirect_stdout(sys.stderr):
        built_in = [
            gadget if gadget.read_only else gadget.with_options(needs_approval=True)
            for gadget in sorted((*workspace, workspace.SearchFiles), key=lambda gadget: gadget.exclusive)
        ]
        own = dict.fromkeys(gadget for source in dict.fromkeys(settings.gadgets) for gadget in _load(source))
        # A user's gadget takes the place of the built-in of its name.
        names = {gadget.name for gadget in own}
        gadgets = [*(gadget for gadget in built_in if gadget.name not in names), *own]
        async with AsyncExitStack() as connections:
            for prefix, server in settings.mcp_servers():
                gadgets += await connected(prefix, server, connections, taken={g.name for g in gadgets})
            yield Agent(gadgets=gadgets).gadgets


def _load(source: str) -> tuple[Gadget, ...]:
    """The gadgets that `FILE.py` or `MODULE` defines, or the one or several that `:NAME` after it names."""
    if source == "WebSearch":
        return (WebSearch(),)
    place, name = source.rsplit(":", 1) if re.search(r":\w+$", source) else (source, "")
    with _explained(place):
        module = _run_file(Path(place)) if names_a_file(place) else importlib.import_module(place)
        public = {key: value for key, value in vars(module).items() if not key.startswith("_")}
        if name and name not in vars(module):
            raise UsageError(f"It has no {name!r}. {nearest(name, public)}")
        if name:
            return Agent(gadgets=[vars(module)[name]]).gadgets
        # A built-in that the module only imports must not come in without its approval.
        found = tuple(
            value
            for value in public.values()
            if isinstance(value, Gadget) and not isinstance(getattr(value.execute, "__self__", 0), Workspace)
        )
        if not found:
            raise UsageError(f"It has none. Mark a function with @gadget, or name one: {place}:FUNCTION.")
        return found


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError("There is no such file.")
    path = path.resolve()
    name = f"midstream_gadgets:{path}".replace(".", "_")  # so that a file named json.py hides nothing
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_loader(name, loader)
        assert spec
        sys.modules[name] = module_from_spec(spec)
        sys.path.append(str(path.parent))  # its neighbours can be imported, but only while it loads
        try:
            loader.exec_module(sys.modules[name])
        finally:
            sys.path.remove(str(path.parent))
    return sys.modules[name]


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == Path(place).resolve()]
        if isinstance(error, ModuleNotFoundError) and not names_a_file(place):
            cause += ". Name a file by its path, as in ./tools.py."
        where = f"{place}, line {lines[-1]}" if lines else place
        raise UsageError(f"Cannot load gadgets from {where}: {cause}") from None
