"""MCP both ways: with `serve` this file is a server, and without it an agent that uses that server.

pip install ".[mcp]"
python examples/mcp_tools.py
"""

import asyncio
import sys

from midstream import Agent
from midstream.integrations.mcp import connect, serve_stdio


def count_words(text: str) -> int:
    """Count the words in a text."""
    return len(text.split())


async def main() -> None:
    async with connect([sys.executable, __file__, "serve"], prefix="text") as server:
        print("Tools:", ", ".join(gadget.name for gadget in server))
        print(await Agent(gadgets=server).ask_and_collect("How many words are in 'one two three'?"))


if __name__ == "__main__":
    asyncio.run(serve_stdio([count_words], name="text") if sys.argv[1:] == ["serve"] else main())
