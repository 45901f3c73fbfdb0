"""`midstream web`: a chat page for an agent, served on loopback. The page itself is in `static`."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from midstream.integrations._extras import needs_extra


async def web(flags: Mapping[str, Any], typed: Mapping[str, str]) -> int:
    with needs_extra("web"):
        for library in ("ag_ui", "uvicorn"):
            import_module(library)
    from midstream._cli.web.command import serve

    return await serve(flags, typed)
