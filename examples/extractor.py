"""Turns a folder of invoices into typed records, many at once and under a rate limit.

python examples/extractor.py path/to/folder --per-minute 300 > invoices.jsonl

Each record is printed as soon as it is ready. Progress, cost and the documents that failed go to stderr.
"""

import argparse
import asyncio
import json
import sys
from datetime import date
from pathlib import Path

from pydantic import BaseModel, Field

from midstream import Agent, AuthenticationError, Midstream, MidstreamError, QuotaError, UsageError
from midstream.gadgets import Workspace


class Invoice(BaseModel):
    number: str
    seller: str
    due: date
    total: float = Field(ge=0)


async def extract(agent: Agent, folder: Workspace, name: str) -> tuple[float | None, str | None]:
    """Prints the record. Gives the cost, which a failed run has too, and the problem if there is one."""
    # ReadFile knows the usual encodings. It reads the first 100,000 characters.
    document = await folder.read_file.invoke({"file_path": name})
    if document.error or not document.text.strip():
        return 0, document.error or "The file is empty."
    try:
        result = await agent.text_object(messages=[document.text], structured_output=Invoice)
    except (UsageError, AuthenticationError, QuotaError):
        raise  # Every other document would fail in the same way.
    except MidstreamError as error:
        return error.result.cost if error.result else None, str(error)
    print(json.dumps({"file": name, **result.object.model_dump(mode="json")}), flush=True)
    return result.cost, None


async def main(folder: Workspace, names: list[str], per_minute: float, at_once: int) -> int:
    client = Midstream(rate_limit=per_minute, max_retries=5)
    agent = Agent(client=client, system_prompt="Copy the facts from the invoice that you are given.")
    slots = asyncio.Semaphore(at_once)
    costs: list[float | None] = []
    failed = 0

    async def process(name: str) -> None:
        nonlocal failed
        async with slots:
            cost, problem = await extract(agent, folder, name)
        costs.append(cost)
        failed += problem is not None
        outcome = "ok" if problem is None else f"failed: {problem!r}"
        print(f"[{len(costs)}/{len(names)}, {spent(costs)}] {name!r} {outcome}", file=sys.stderr)

    await asyncio.gather(*map(process, names))
    print(f"{len(names) - failed} extracted, {failed} failed, {spent(costs)}", file=sys.stderr)
    return 1 if failed else 0


def spent(costs: list[float | None]) -> str:
    known = [cost for cost in costs if cost is not None]
    unknown = len(costs) - len(known)
    return f"${sum(known):.4f}" + (f" and {unknown} of unknown cost" if unknown else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the documents, as *.txt")
    parser.add_argument("--per-minute", type=float, default=50, help="requests a minute, retries included")
    parser.add_argument("--at-once", type=int, default=20, help="documents in progress")
    options = parser.parse_args()
    documents = sorted(path.name for path in options.folder.glob("*.txt"))
    if not documents or options.at_once < 1:
        parser.error("give a folder that holds *.txt files, and an --at-once of 1 or more")
    try:
        sys.exit(asyncio.run(main(Workspace(options.folder), documents, options.per_minute, options.at_once)))
    except MidstreamError as error:
        sys.exit(f"Error: {error}")
