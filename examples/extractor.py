"""Turns a folder of PDF invoices into checked records, many at once, with a second model for an outage.

python examples/extractor.py path/to/folder --model sonnet --fallback gpt5 > invoices.jsonl

Each record is printed as soon as it is ready. The cost and the files that failed go to stderr.
After a kill or a failure, run it again: what is finished comes from invoices.db in that folder.
"""

import argparse
import asyncio
import json
import sys
from datetime import date
from decimal import Decimal
from hashlib import sha256
from pathlib import Path

from pydantic import BaseModel

from midstream import (
    Agent,
    AuthenticationError,
    Budget,
    Document,
    InvalidOutput,
    Midstream,
    MidstreamError,
    QuotaError,
    Store,
    StoreError,
)

AT_ONCE = 20


class Invoice(BaseModel):
    number: str
    seller: str
    due: date
    amounts: list[Decimal]
    total: Decimal


def adds_up(invoice: Invoice) -> None:
    if sum(invoice.amounts) != invoice.total:
        raise InvalidOutput(f"The amounts come to {sum(invoice.amounts)}, not the total. Read them again.")


async def main(agent: Agent, store: Store, dollars: float, paths: list[Path]) -> int:
    earlier = await store.conversations(limit=None)
    budget = Budget(dollars, spent=sum([await item.cost() or 0 for item in earlier]))
    agent, slots = agent.with_options(max_cost=budget), asyncio.Semaphore(AT_ONCE)

    async def extract(path: Path) -> bool:
        try:
            async with slots:
                pdf = Document.from_file(path)
                item = store.conversation(sha256(f"{pdf.name} {pdf.url}".encode()).hexdigest())
                # With no prompt, a finished item gives its stored answer, and any other goes on.
                prompt = [pdf] if await item.status() == "new" else None
                result = await agent.text_object(prompt, structured_output=Invoice, conversation=item)
        except (AuthenticationError, QuotaError, StoreError):
            raise  # Every other file would fail in the same way.
        except MidstreamError as error:
            print(f"{path.name!r} failed: {str(error)!r}", file=sys.stderr)
            return False
        print(json.dumps({"file": path.name, **result.object.model_dump(mode="json")}), flush=True)
        return True

    done = sum(await asyncio.gather(*map(extract, paths)))
    print(f"{done} of {len(paths)} extracted, for ${budget.spent:.4f}", file=sys.stderr)
    return 0 if done == len(paths) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--fallback", action="append", default=[], help="takes over when the model fails")
    parser.add_argument("--per-minute", type=float, default=50, help="requests a minute, retries included")
    parser.add_argument("--dollars", type=float, default=20, help="the most to spend on the whole folder")
    options = parser.parse_args()
    if not (pdfs := sorted(options.folder.glob("*.[pP][dD][fF]"))):
        parser.error("give a folder that holds PDF files")
    try:
        reader = Agent(
            options.model,
            fallbacks=options.fallback,
            client=Midstream(rate_limit=options.per_minute),
            system_prompt="Copy the facts from the invoice. The amounts are its lines, taxes and discounts.",
            check=adds_up,
        )
        sys.exit(asyncio.run(main(reader, Store(options.folder / "invoices.db"), options.dollars, pdfs)))
    except MidstreamError as error:
        sys.exit(f"Error: {error}")
