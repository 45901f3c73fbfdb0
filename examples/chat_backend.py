"""A chat back end for any number of workers. A message can steer a reply that is under way on another.

pip install . starlette uvicorn
uvicorn --app-dir examples --workers 2 chat_backend:app

POST /chats/ID   {"message": "Hello."}   streams lines of JSON, or gives a 202 and joins the reply under way
GET  /chats/ID                           gives all that was said

Whoever knows a chat's id can use it, so each is a random UUID. If a stream ends in "busy", send again.
"""

import json
import logging
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from midstream import Agent, ConversationBusy, MidstreamError, Run, Store, UsageError

agent = Agent(system_prompt="You are a helpful assistant.", summarize=True)
store = Store("chats.db")


async def lines(run: Run[None]) -> AsyncIterator[str]:
    try:
        async for event in run:  # a client that leaves cancels the run
            if event.type in ("text", "user_message"):
                yield json.dumps({"type": event.type, "text": event.text}) + "\n"
            elif event.type == "retry":
                yield json.dumps({"type": "withdraw", "characters": event.discarded}) + "\n"
        reason = run.result.stop_reason
    except MidstreamError as error:
        logging.getLogger("chat").exception("The reply failed")
        reason = "busy" if isinstance(error, ConversationBusy) else "error"
    yield json.dumps({"type": "end", "reason": reason}) + "\n"


async def handle(request: Request) -> Response:
    chat = store.conversation(str(request.path_params["id"]))
    if request.method != "POST":
        said = [message for message in await chat.transcript() if message.text and not message.by_library]
        return JSONResponse([{"role": message.role, "text": message.text} for message in said])
    try:
        message = (await request.json())["message"]
        run = agent.run(message or "", conversation=chat)  # it starts only when it is read
    except (ValueError, TypeError, KeyError, UsageError):
        return JSONResponse({"error": 'Send {"message": "some text"}.'}, 400)
    if await chat.status() == "running":
        with suppress(UsageError):  # That run has just ended, so the message starts the next.
            await chat.send(message)
            return Response(status_code=202)
    return StreamingResponse(lines(run), media_type="application/x-ndjson")


app = Starlette(routes=[Route("/chats/{id:uuid}", handle, methods=["GET", "POST"])])
