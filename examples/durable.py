"""A refund desk whose runs outlive their workers. It needs the `temporal` extra and a Temporal server.

    temporal server start-dev
    python examples/durable.py worker                   # as many as you like; kill any at any time
    python examples/durable.py ask "Refund order 7."

The model is the environment's default, and only workers need its key.
"""

import argparse
import asyncio
import os
import signal

from temporalio.client import Client

from midstream import Agent, gadget
from midstream.integrations.temporal import DurableAgent


@gadget(idempotent=True)
def look_up(order: int) -> dict[str, object]:
    """An order's price and state."""
    return {"order": order, "dollars": 40, "state": "returned"}


@gadget(needs_approval=True)
def refund(order: int) -> str:
    """Pay an order's price back."""
    return f"Order {order} is refunded."


desk = DurableAgent(
    Agent(gadgets=[look_up, refund], system_prompt="Refund orders that were returned."), task_queue="refunds"
)


async def work(client: Client) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with desk.worker(client):
        await stop.wait()


async def ask(client: Client, prompt: str) -> None:
    run = await desk.start(client, prompt)
    print(f"Started {run.id}")
    async for event in run:
        if event.type == "text":
            print(event.content, end="", flush=True)
        elif event.type == "approval_required":
            question = f"\nAllow {event.call.gadget_name} {event.call.parameters}? [y/N] "
            allowed = (await asyncio.to_thread(input, question)).strip().lower() == "y"
            await (run.approve if allowed else run.deny)(event.invocation_id)
    print()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("role", choices=["worker", "ask"])
    parser.add_argument("prompt", nargs="?", default="Refund order 7.")
    parser.add_argument("--address", default=os.environ.get("TEMPORAL_ADDRESS", "localhost:7233"))
    given = parser.parse_args()
    client = await Client.connect(given.address)
    await (work(client) if given.role == "worker" else ask(client, given.prompt))


if __name__ == "__main__":
    asyncio.run(main())
