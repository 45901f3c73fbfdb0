"""An agent as an ASGI app for the Vercel AI SDK's `useChat`."""

from midstream.integrations._serving import Caller
from midstream.integrations.ai_sdk._app import ChatApp

__all__ = ["Caller", "ChatApp"]
