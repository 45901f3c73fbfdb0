"""A worker process: `worker.py ADDRESS QUEUE FOLDER MODEL_URL`.

Its gadgets write a line to FOLDER/ledger as they start and as they end. A call with `hold` ends only
once FOLDER has a file of that name.
"""

import asyncio
import os
import sys
from datetime import timedelta
from pathlib import Path

from temporalio.client import Client

from midstream import Agent, Midstream, gadget
from midstream.integrations.temporal import DurableAgent

KEY = "sk-a-key-that-must-stay-on-the-worker"
MODEL = "openai-chat:gpt-4o"


def durable_agent(queue, folder, model_url, takeover_after=30, output=None):
    def record(line):
        with (folder / "ledger").open("a") as ledger:
            ledger.write(f"{line} {os.getpid()}\n")

    async def pay(item: str, hold: str = "") -> str:
        record(f"start {item}")
        while hold and not (folder / hold).exists():
            await asyncio.sleep(0.02)
        record(f"end {item}")
        return f"did {item}"

    gadgets = [
        pay,
        gadget(pay, name="look", idempotent=True),
        gadget(pay, name="alone", exclusive=True),
        gadget(pay, name="late", eager=False),
        gadget(pay, name="refund", needs_approval=True),
    ]
    options = {"client": Midstream(base_url=model_url, api_key=KEY), "protocol": "native"}
    if hasattr(Agent, "scripts"):  # earlier releases run this too
        gadgets.append(Agent(MODEL, gadgets=[*gadgets], **options).as_gadget(name="clerk"))
        options["scripts"] = True
    agent = Agent(MODEL, gadgets=gadgets, **options)
    return DurableAgent(agent, task_queue=queue, output=output, takeover_after=float(takeover_after))


async def main(address, queue, folder, model_url):
    client = await Client.connect(address)
    quick = {"sticky_queue_schedule_to_start_timeout": timedelta(seconds=1)}
    plain = durable_agent(queue, Path(folder), model_url)
    typed = durable_agent(f"{queue}-typed", Path(folder), model_url, output=list[int])
    async with plain.worker(client, **quick), typed.worker(client, **quick):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # so that it never outlives whoever started it


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
