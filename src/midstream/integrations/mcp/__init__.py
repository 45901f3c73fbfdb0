"""The Model Context Protocol, both ways: a server's tools as gadgets, and gadgets as a server."""

from midstream.integrations._extras import needs_extra

with needs_extra("mcp"):
    from midstream.integrations.mcp._client import connect
    from midstream.integrations.mcp._server import http_app, serve_stdio

__all__ = ["connect", "http_app", "serve_stdio"]
