"""An MCP server made with the official package alone, which lists its tools three to a page."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from mcp import MCPError, stdio_server, types
from mcp.server import Server

ANYTHING = {"type": "object"}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
AWKWARD_NAMES = [
    "files.read",
    "files/read",
    "files_read",
    "3d",
    "-x",
    "größe",
    "n" * 70 + "a",
    "n" * 70 + "b",
]
TOOLS = [
    types.Tool(name="add", description="Add two numbers.", input_schema=NUMBERS),
    types.Tool(name="old_schema", input_schema={"type": "object", "properties": {"a": {"type": "int"}}}),
    types.Tool(name="read", input_schema=ANYTHING, annotations=types.ToolAnnotations(read_only_hint=True)),
    *(
        types.Tool(name=name, input_schema=ANYTHING)
        for name in "echo fail refuse count wait cancelled mixed data big env folder pids die freeze".split()  # noqa: SIM905
    ),
    *(types.Tool(name=name, input_schema=ANYTHING) for name in AWKWARD_NAMES),
]


def text(content, **fields):
    return types.CallToolResult(content=[types.TextContent(text=str(content))], **fields)


def make_server(endless=False):
    cancelled = asyncio.Event()

    async def list_tools(context, page):
        start = int(page.cursor) if page and page.cursor else 0
        if endless:
            return types.ListToolsResult(tools=[], next_cursor="0")
        following = str(start + 3) if start + 3 < len(TOOLS) else None
        return types.ListToolsResult(tools=TOOLS[start : start + 3], next_cursor=following)

    async def call_tool(context, request):
        arguments = request.arguments or {}
        match request.name:
            case "add":
                return text(arguments["a"] + arguments["b"])
            case "echo" | "old_schema":
                return text(arguments)
            case "fail":
                return text("The disk is full.", is_error=True)
            case "refuse":
                raise MCPError(types.INVALID_PARAMS, "No such city")
            case "count":
                await context.session.report_progress(1, 2)
                await context.session.report_progress(2, 2, "nearly")
                return text("counted")
            case "wait":
                try:
                    await context.session.report_progress(0, message="waiting")
                    await asyncio.Future()
                finally:
                    cancelled.set()
            case "cancelled":
                return text(await cancelled.wait())
            case "mixed":
                note = types.TextResourceContents(uri="memo://1", text="A note.")
                return types.CallToolResult(
                    content=[
                        types.ImageContent(data="AAAA", mime_type="image/png"),
                        types.EmbeddedResource(resource=note),
                        types.EmbeddedResource(resource=types.BlobResourceContents(uri="b://1", blob="AAAA")),
                        types.ResourceLink(name="report", uri="memo://2"),
                    ]
                )
            case "data":
                return types.CallToolResult(content=[], structured_content={"city": "Kraków"})
            case "big":
                await context.session.report_progress(1)  # the answer then comes as an event stream
                return text("x" * 3_000_000)
            case "env":
                return text(dict(os.environ))
            case "folder":
                return text(Path.cwd())
            case "pids":
                return text(f"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}")
            case "die":
                print("Out of ink.", file=sys.stderr, flush=True)
                os._exit(3)
            case "freeze":
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                time.sleep(60)
        return text(f"called {request.name}")

    return Server("counterpart", on_list_tools=list_tools, on_call_tool=call_tool)


async def main():
    server = make_server()
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


COMMAND = [sys.executable, Path(__file__)]

if __name__ == "__main__":
    asyncio.run(main())
