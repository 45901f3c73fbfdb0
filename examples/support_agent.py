"""A support desk on any number of workers. Its front desk hands refunds to billing, and staff approve each.

pip install ".[ag-ui,postgres]" starlette uvicorn
export STAFF_TOKEN=a-long-secret CHATS=postgresql://localhost/support   # or a SQLite file
uvicorn --app-dir examples --workers 2 support_agent:app

/agent     AG-UI. A customer is known by a random token of their own, in `Authorization`
/waiting   staff: the chats that wait. They read and resume one at /agent, with its owner in `Customer`

Staff send `Authorization: Bearer a-long-secret`. Any customer can ask about any order.
"""

import os
import sqlite3
from contextlib import asynccontextmanager, closing
from hashlib import sha256
from secrets import compare_digest

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from midstream import Agent, GadgetError, Store, gadget
from midstream.integrations.ag_ui import AgentApp, Caller

DOLLARS = {7: 250, 8: 40}


@gadget(needs_approval=True, idempotent=True)
def refund(order: int) -> str:
    """Refund an order in full."""
    if order not in DOLLARS:
        raise GadgetError(f"There is no order {order}.")
    with closing(sqlite3.connect("payments.sqlite")) as bank, bank:  # in place of a payment provider
        bank.execute("CREATE TABLE IF NOT EXISTS refunds (order_id PRIMARY KEY, dollars)")
        paid = bank.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?)", [order, DOLLARS[order]]).rowcount
    return f"Refunded ${DOLLARS[order]}." if paid else "That order has already been refunded."


hand_back = Agent.as_handoff(lambda: agent, name="front_desk", description="For all but refunds.")
billing = Agent(gadgets=[refund, hand_back], system_prompt="You handle a shop's refunds. Be brief.")
agent = Agent(
    gadgets=[billing.as_handoff(name="billing", description="For refunds.")],
    system_prompt="You are the front desk of a shop. Be brief.",
)

# The server.
STAFF = f"Bearer {os.environ['STAFF_TOKEN']}".encode()
store = Store(os.environ["CHATS"])


def authenticate(scope) -> Caller | None:
    headers = Request(scope).headers
    token = headers.get("authorization", "").encode()
    if compare_digest(token, STAFF):
        return Caller(headers.get("customer", "staff"))
    return Caller(sha256(token).hexdigest(), can_approve=False) if len(token) >= 20 else None


async def waiting(request: Request) -> JSONResponse:
    if not (caller := authenticate(request.scope)) or not caller.can_approve:
        return JSONResponse({"error": "Only staff may do this."}, 401)
    chats = await store.conversations(status="paused")
    return JSONResponse([{"id": chat.id, "owner": chat.owner, "title": chat.title} for chat in chats])


@asynccontextmanager
async def lifespan(app):
    yield
    await endpoint.aclose()  # a refund whose page has closed still finishes


endpoint = AgentApp(agent, store=store, authenticate=authenticate)
app = Starlette(routes=[Route("/agent", endpoint), Route("/waiting", waiting)], lifespan=lifespan)
