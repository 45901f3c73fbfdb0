"""The user's own gadgets, from the files and modules that --gadget names."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from midstream import Agent, Gadget, UsageError
from midstream._cli.settings import names_a_file
from midstream._cli.text import nearest
from midstream.gadgets import WebSearch, Workspace


def load_gadgets(sources: Sequence[str]) -> tuple[Gadget, ...]:
    found = dict.fromkeys(gadget for source in dict.fromkeys(sources) for gadget in _load(source))
    return tuple(Agent(gadgets=list(found)).gadgets)  # which refuses two of one name


def _load(source: str) -> tuple[Gadget, ...]:
    """The gadgets that `FILE.py` or `MODULE` defines, or the one or several that `:NAME` after it names."""
    if source == "WebSearch":
        return (WebSearch(),)
    with loaded(source, "gadgets") as (module, name):
        public = [value for key, value in vars(module).items() if not key.startswith("_")]
        if name:
            return Agent(gadgets=[vars(module)[name]]).gadgets
        # A built-in that the module only imports must not come in without its approval.
        found = tuple(
            value
            for value in public
            if isinstance(value, Gadget) and not isinstance(getattr(value.execute, "__self__", 0), Workspace)
        )
        if not found:
            raise UsageError(f"It has none. Mark a function with @gadget, or name one: {source}:FUNCTION.")
        return found


@contextmanager
def loaded(source: str, what: str) -> Iterator[tuple[ModuleType, str]]:
    """The module of `FILE.py[:NAME]` or `MODULE[:NAME]`, and the name. It explains errors in its block."""
    place, name = source.rsplit(":", 1) if re.search(r":\w+$", source) else (source, "")
    with _explained(place, what):
        module = _run_file(Path(place)) if names_a_file(place) else importlib.import_module(place)
        if name and name not in vars(module):
            public = (key for key in vars(module) if not key.startswith("_"))
            raise UsageError(f"It has no {name!r}. {nearest(name, public)}")
        yield module, name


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
def _explained(place: str, what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == Path(place).resolve()]
        if isinstance(error, ModuleNotFoundError) and not names_a_file(place):
            cause += ". Name a file by its path, as in ./tools.py."
        where = f"{place}, line {lines[-1]}" if lines else place
        raise UsageError(f"Cannot load {what} from {where}: {cause}") from None
