"""A callable that a user gives may be sync or async."""

import inspect
from typing import Any


async def awaited(value: Any) -> Any:
    """What a sync or an async callable came to."""
    return await value if inspect.isawaitable(value) else value
