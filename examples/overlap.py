"""What early start saves, against a pretend provider on loopback. It needs no key and no model.

A reply streams for 2 s, and opens each half second with a call. The four calls take 2, 1.5, 1 and 0.5 s to
run, and then the answer takes 0.5 s. Started early, they end with the reply and the run takes 2.5 s. Held
back, it takes 4.5 s.
"""

import asyncio
import json
import time
from typing import Any

from aiohttp import web

from midstream import Agent, Midstream


async def work(seconds: float) -> str:
    """Do some slow work."""
    await asyncio.sleep(seconds)
    return "done"


async def provider(request: web.Request) -> web.StreamResponse:
    messages = (await request.json())["messages"]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(delta: dict[str, Any], finish: str | None = None) -> None:
        chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

    if messages[-1]["role"] == "user":
        for index, seconds in enumerate([2, 1.5, 1, 0.5]):
            function = {"name": "work", "arguments": json.dumps({"seconds": seconds})}
            await send({"tool_calls": [{"index": index, "id": f"call_{index}", "function": function}]})
            await asyncio.sleep(0.5)
        await send({}, "tool_calls")
    else:
        await asyncio.sleep(0.5)
        await send({"content": "All four are done."}, "stop")
    await response.write(b"data: [DONE]\n\n")
    return response


async def main() -> None:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", provider)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    client = Midstream(base_url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1", api_key="none")

    for eager in (True, False):
        print(f"eager={eager}")
        started = time.perf_counter()
        async for event in Agent("openai-chat:pretend", client=client, gadgets=[work], eager=eager).run("Go"):
            clock = f"  {time.perf_counter() - started:.1f} s"
            if event.type == "gadget_call":
                print(clock, "written ", event.call.invocation_id)
            elif event.type == "gadget_result":
                print(clock, "finished", event.result.invocation_id)
            elif event.type == "finish":
                print(clock, event.result.text)
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
