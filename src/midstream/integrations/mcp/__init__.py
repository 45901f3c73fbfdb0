"""The Model Context Protocol, both ways: a server's tools as gadgets, and gadgets as a server."""

from midstream.integrations._extras import needs_extra
from midstream.integrations._serving import Caller

with needs_extra("mcp"):
    from midstream.integrations.mcp._connection import Connection, connect
    from midstream.integrations.mcp._oauth import LoginRequired, OAuth
    from midstream.integrations.mcp._server import http_app, serve_stdio

__all__ = ["Caller", "Connection", "LoginRequired", "OAuth", "connect", "http_app", "serve_stdio"]
