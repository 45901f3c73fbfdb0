"""A process that runs one conversation, for tests to kill, freeze and race.

usage: worker.py LOCATION FOLDER ID TAKEOVER_AFTER ACTION

Its gadgets note each start in FOLDER/ran, and those whose tags begin with `slow` wait for a line of input.
"""

import asyncio
import json
import sys
from pathlib import Path

from midstream import Agent, GadgetContext, MidstreamError, Store, gadget
from midstream.testing import ScriptedModel

call = ScriptedModel.call


def desk(folder, wait):
    async def act(tag: str, context: GadgetContext) -> str:
        with (Path(folder) / "ran").open("a") as ran:
            ran.write(f"{tag} {context.idempotency_key}\n")
        if tag.startswith("slow"):
            await wait()
        return f"did {tag}"

    def reply(request):
        if request.messages[-1].results:
            return json.dumps({r.parameters["tag"]: r.text for r in request.messages[-1].results})
        return [call(name, {"tag": tag}) for name, tag in json.loads(request.messages[-1].text)]

    gadgets = [
        gadget(act),
        gadget(act, name="again", idempotent=True),
        gadget(act, name="pay", needs_approval=True),
        gadget(act, name="alone", exclusive=True),
    ]
    return Agent(ScriptedModel(reply, protocol="native"), gadgets=gadgets)


async def main(location, folder, id, takeover_after, action):
    chat = Store(location, takeover_after=float(takeover_after)).conversation(id)
    agent = desk(folder, lambda: asyncio.to_thread(sys.stdin.readline))
    await chat.status()
    print("ready", flush=True)
    sys.stdin.readline()
    try:
        result = await agent.run(conversation=chat, **json.loads(action))
        print(result.stop_reason, flush=True)
    except MidstreamError as error:
        print(type(error).__name__, flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
