"""The error for an integration that is imported without its extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from midstream import MidstreamError


class MissingExtra(MidstreamError, ImportError):
    """An integration's library is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Enclose the imports that only `extra` provides."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f"This needs midstream's {extra!r} extra ({error}). "
            f'In a checkout of midstream, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
