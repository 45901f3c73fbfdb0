"""A returns desk that uses only what the manual describes. It keeps its files in the current folder.

returns_desk.py ask PROMPT | approve ID                          each line on stdin steers the run
returns_desk.py worker ADDRESS QUEUE
returns_desk.py (start | send | allow | follow) ADDRESS QUEUE [WORDS]
uvicorn returns_desk:app
"""

import asyncio
import json
import sys
import threading
from pathlib import Path

from pydantic import BaseModel
from temporalio.client import Client

from midstream import Agent, GadgetContext, History, InvalidOutput, Prices, Store, gadget
from midstream.integrations.ag_ui import AgentApp, Caller
from midstream.integrations.temporal import DurableAgent

DEPS = {"customer": "ito"}
SAVED = Path("chat.json")


class Verdict(BaseModel):
    refundable: bool
    dollars: int


class Letter(BaseModel):
    text: str
    dollars: int


def log(line: str) -> None:
    with Path("log").open("a", encoding="utf-8") as file:
        print(line, file=file)


@gadget(read_only=True)
def returned_orders(context: GadgetContext[dict]) -> list[int]:
    """The orders that the customer sent back."""
    log(f"list {context.deps['customer']}")
    return [1, 2, 3]


def open_parcel(order: int) -> str:
    """Look at what came back."""
    log(f"open {order}")
    return "worn" if order == 2 else "unused"


@gadget(needs_approval=True)
def refund(order: int, dollars: int) -> str:
    """Pay the customer back."""
    log(f"refund {order} {dollars}")
    return "Refunded."


def is_signed(letter: Letter, deps: dict) -> None:
    if deps["customer"] not in letter.text:
        raise InvalidOutput("Name the customer.")


inspector = Agent("gemini:gemini-3.5-flash", gadgets=[open_parcel], prices=Prices(1, 0))
inspect = inspector.as_gadget(name="inspect", description="Judge one return.", output=Verdict)
desk = Agent(
    "anthropic:claude-haiku-4-5",
    fallbacks=["openai-responses:gpt-5.4"],
    prices={"anthropic:claude-haiku-4-5": Prices(100, 0), "openai-responses:gpt-5.4": Prices(10_000, 0)},
    system_prompt=lambda deps: f"You serve {deps['customer']}.",
    gadgets=[returned_orders, inspect, refund],
    scripts=True,
    check=is_signed,
    max_cost=1,
)


def say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def report(result, pending) -> None:
    letter = result.object and result.object.model_dump()
    waiting = {request.invocation_id: request.call.parameters for request in pending}
    say(stop_reason=result.stop_reason, letter=letter, cost=result.cost, waiting=waiting)


def locally(command: str, words: str) -> None:
    if command == "ask":
        run = desk.run(words, output=Letter, deps=DEPS)
    else:
        history = History.from_json(SAVED.read_bytes())
        run = desk.run(history=history, answers={words: True}, output=Letter, deps=DEPS)

    def steer() -> None:
        for line in sys.stdin:
            run.send(line.strip())
            say(sent=True)

    threading.Thread(target=steer, daemon=True).start()
    result = run.wait()
    SAVED.write_text(result.history.to_json(), encoding="utf-8")
    report(result, result.pending)


async def on_temporal(command: str, address: str, queue: str, words: str = "") -> None:
    client = await Client.connect(address)
    durable = DurableAgent(desk, task_queue=queue, output=Letter, takeover_after=10)
    run = durable.attach(client, queue)
    if command == "worker":
        await durable.worker(client).run()
    elif command == "start":
        await durable.start(client, words, id=queue, deps=DEPS)
    elif command == "send":
        await run.send(words)
    elif command == "allow":
        await run.approve(words)
    else:
        async for event in run:
            if event.type == "approval_required":
                say(waiting={event.invocation_id: event.call.parameters})
        report(await run.result(), await run.pending())


app = AgentApp(
    desk, output=Letter, store=Store("web.sqlite"), authenticate=lambda scope: Caller("ito", deps=DEPS)
)

if __name__ == "__main__":
    if sys.argv[1] in ("ask", "approve"):
        locally(*sys.argv[1:])
    else:
        asyncio.run(on_temporal(*sys.argv[1:]))
