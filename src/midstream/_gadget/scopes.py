"""The local names that a postponed annotation can use. Python keeps them only while their scope runs."""

import builtins
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, get_origin


def callers_names() -> dict[str, Any]:
    """The local classes and aliases of all callers, for a type whose fields name them."""
    return {
        name: value
        for frame in reversed(list(_callers()))
        if frame.f_code.co_name != "<module>"
        for name, value in list(frame.f_locals.items())
        if isinstance(value, type) or get_origin(value)
    }


def enclosing_names(function: Callable[..., Any], module: Mapping[str, Any]) -> dict[str, Any]:
    """The names of the classes and running functions that `function` was defined in."""

    def encloses(scope: str) -> bool:
        return str(getattr(function, "__qualname__", "")).startswith(f"{scope}.")

    def is_visible(name: str, value: object) -> bool:
        # A method or a variable called `list` must not hide the type.
        return isinstance(value, type) or not (name in module or hasattr(builtins, name))

    bound = getattr(function, "__self__", None)
    classes = (bound if isinstance(bound, type) else type(bound)).__mro__
    scopes: list[Mapping[str, Any]] = [vars(kind) for kind in classes if encloses(kind.__qualname__)]
    scopes += (f.f_locals for f in _callers() if f.f_globals is module and encloses(f.f_code.co_qualname))
    return {
        name: value for scope in reversed(scopes) for name, value in scope.items() if is_visible(name, value)
    }


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
