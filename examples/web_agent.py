"""An agent for web pages, with sign-in, and chats and approvals that survive a restart.

pip install ".[ag-ui]" starlette uvicorn
SHOP_TOKEN=a-long-secret uvicorn --app-dir examples web_agent:app

Point an AG-UI client at /agent, or `useChat` at /api/chat, with `Authorization: Bearer a-long-secret`.
"""

import os
import secrets

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Mount, Route

from midstream import Agent, GadgetContext, Store, gadget
from midstream.integrations.ag_ui import AgentApp, Caller
from midstream.integrations.ai_sdk import ChatApp

AUTHORIZATION = f"Bearer {os.environ['SHOP_TOKEN']}".encode()


@gadget(needs_approval=True)
def refund(order: int, context: GadgetContext[str]) -> str:
    """Refund an order."""
    return f"Order {order} was refunded to {context.deps}."


def authenticate(scope) -> Caller | None:
    given = Request(scope).headers.get("authorization", "").encode()
    return Caller("customer-1", deps="customer-1") if secrets.compare_digest(given, AUTHORIZATION) else None


agent = Agent(gadgets=[refund], system_prompt="You help the customers of a shop.")
store = Store("chats.db")
app = Starlette(
    routes=[
        Route("/agent", AgentApp(agent, store=store, authenticate=authenticate)),
        Mount("/api/chat", ChatApp(agent, store=store, authenticate=authenticate)),
    ]
)
