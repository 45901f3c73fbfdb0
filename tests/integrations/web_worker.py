"""The support example, with its agent served to `useChat` too."""

from support_agent import agent, app, authenticate, store

from midstream.integrations.ai_sdk import ChatApp

app.mount("/chat", ChatApp(agent, store=store, authenticate=authenticate))
