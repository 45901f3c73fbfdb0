"""Each library's agent on its own store in a SQLite file, at its defaults. See actors.py for the protocol.

A contender takes the server's URL, its store's location and the gadgets. `run` starts a turn, `recover` takes
up one whose process died, and `approve` allows the call that one waits for. Each gives the streamed text.
"""

import asyncio
import json
import logging
import os
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import contenders
from contenders import MAX_STEPS
from trials import calls, echo, wait

closing = AsyncExitStack()
is_held = False


async def fetch(text: str) -> str:
    """Fetch a page.

    Args:
        text: Its name.
    """
    calls.append((text, time.monotonic()))
    return f"{text} {os.urandom(500).hex()}"[:1_000]


async def act(text: str) -> str:
    """Change something.

    Args:
        text: What to change.
    """
    say(began=text)
    await asyncio.sleep(3_600 if is_held and "slow" in text else 0.1)
    return f"did {text}"


async def pay(text: str) -> str:
    """Pay a bill, once a person has approved.

    Args:
        text: Which bill.
    """
    return await act(text)


def say(**fields):
    print(json.dumps(fields), flush=True)


class Midstream:
    """With no location, nothing is stored. The window is wide, as no peer compacts by default."""

    async def open(self, url, location, gadgets, context_window=10_000_000, **options):
        from midstream import Store, gadget

        gadgets = [gadget(one, needs_approval=one is pay) for one in gadgets]
        self.agent = contenders.midstream_agent(url, gadgets, context_window=context_window, **options)
        self.store = location and closing.enter_context(Store(location))

    async def run(self, id, prompt=None, **options):
        run = self.agent.run(
            prompt, conversation=self.store.conversation(id) if self.store else None, **options
        )
        return "".join([event.content async for event in run if event.type == "text"])

    async def recover(self, id):
        return await self.run(id)

    async def approve(self, id):
        return await self.run(id, answers={"call_0_1": True})  # the server's id for a first call


class LangGraph:
    async def open(self, url, location, gadgets, deltas=False):
        from langchain.agents import create_agent
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        self.agent = create_agent(
            contenders.langchain_model(url),
            tools=gadgets,
            checkpointer=await closing.enter_async_context(AsyncSqliteSaver.from_conn_string(location)),
            middleware=[HumanInTheLoopMiddleware({"pay": True})] if pay in gadgets else [],
            state_schema=self.state_of_deltas() if deltas else None,
        )

    def state_of_deltas(self):
        """Its beta option that stores each step's new messages, in place of them all."""
        from functools import reduce
        from typing import Annotated

        from langchain.agents import AgentState
        from langgraph.channels.delta import DeltaChannel
        from langgraph.graph.message import add_messages

        class State(AgentState):
            messages: Annotated[list, DeltaChannel(lambda state, writes: reduce(add_messages, writes, state))]

        return State

    async def stream(self, id, input):
        config = {"recursion_limit": MAX_STEPS, "configurable": {"thread_id": id}}
        chunks = self.agent.astream(input, config, stream_mode="messages")
        return "".join(
            [chunk.content async for chunk, origin in chunks if origin["langgraph_node"] == "model"]
        )

    async def run(self, id, prompt):
        return await self.stream(id, {"messages": [{"role": "user", "content": prompt}]})

    async def recover(self, id):
        return await self.stream(id, None)

    async def approve(self, id):
        from langgraph.types import Command

        return await self.stream(id, Command(resume={"decisions": [{"type": "approve"}]}))


class OpenAIAgents:
    """A session holds finished steps. A paused run's state is the application's to keep, here in a file."""

    async def open(self, url, location, gadgets):
        from agents import Agent, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled

        set_tracing_disabled(True)
        model = OpenAIChatCompletionsModel("gpt-4o", contenders.openai_client(url))
        tools = [function_tool(one, needs_approval=one is pay) for one in gadgets]
        self.agent, self.location = Agent(name="Assistant", model=model, tools=tools), location

    async def run(self, id, input):
        from agents import Runner, SQLiteSession

        session, text = SQLiteSession(id, self.location), []
        result = Runner.run_streamed(self.agent, input, session=session, max_turns=MAX_STEPS)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                text.append(event.data.delta)
        if result.interruptions:
            Path(f"{self.location}-{id}").write_text(result.to_state().to_string())
        session.close()
        return "".join(text)

    async def recover(self, id):
        return await self.run(id, [])

    async def approve(self, id):
        from agents import RunState

        state = await RunState.from_string(self.agent, Path(f"{self.location}-{id}").read_text())
        for request in state.get_interruptions():
            state.approve(request)
        return await self.run(id, state)


class PydanticAI:
    """Each gadget is a DBOS step, and an approval is a workflow whose id makes it unique."""

    async def open(self, url, location, gadgets):
        from dbos import DBOS
        from pydantic_ai import Agent, DeferredToolRequests, Tool, UsageLimits
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        async def read(context, events):  # with a handler, it streams
            async for _ in events:
                pass

        DBOS(config={"name": "benchmark", "system_database_url": f"sqlite:///{location}"})
        agent = Agent(
            contenders.pydantic_ai_model(url),
            name="assistant",
            tools=[Tool(DBOS.step()(one), requires_approval=one is pay) for one in gadgets],
            output_type=[str, DeferredToolRequests],
            capabilities=[DBOSDurability(event_stream_handler=read)],
        )

        @DBOS.workflow()
        async def turn(**arguments):
            result = await agent.run(**arguments, usage_limits=UsageLimits(request_limit=MAX_STEPS))
            return (result.output, None) if isinstance(result.output, str) else ("", result)

        self.dbos, self.turn = DBOS, turn
        DBOS.launch()
        closing.callback(DBOS.destroy)

    async def start(self, id, **arguments):
        from dbos import SetWorkflowID

        with SetWorkflowID(id):
            return (await self.turn(**arguments))[0]

    async def outcome(self, id):
        return await (await self.dbos.retrieve_workflow_async(id)).get_result()

    async def run(self, id, prompt):
        return await self.start(id, user_prompt=prompt)

    async def recover(self, id):
        """`launch` has taken it up."""
        return (await self.outcome(id))[0]

    async def approve(self, id):
        from pydantic_ai import DeferredToolResults

        _, paused = await self.outcome(id)
        answers = DeferredToolResults(approvals={call.tool_call_id: True for call in paused.output.approvals})
        history = paused.all_messages()
        return await self.start(f"{id}-approved", message_history=history, deferred_tool_results=answers)


CONTENDERS = {
    "midstream": Midstream,
    "langgraph": LangGraph,
    "openai_agents": OpenAIAgents,
    "pydantic_ai": PydanticAI,
}


async def serve(library, url, location, gadgets, hold=False, **options):
    global is_held
    is_held, contender = hold, CONTENDERS[library]()
    offered = [one for one in (echo, wait, fetch, act, pay) if one.__name__ in gadgets]
    async with closing:
        await contender.open(url, location, offered, **options)
        say(ready=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            method, runs = json.loads(line)
            calls.clear()
            cpu, wall = time.process_time(), time.perf_counter()
            ends = await asyncio.gather(
                *(getattr(contender, method)(*run) for run in runs), return_exceptions=True
            )
            say(
                cpu=time.process_time() - cpu,
                wall=time.perf_counter() - wall,
                calls=[text for text, _ in calls],
                texts=[end for end in ends if isinstance(end, str)],
                errors=[repr(end) for end in ends if not isinstance(end, str)],
            )


if __name__ == "__main__":
    logging.disable()
    asyncio.run(serve(**json.loads(sys.argv[1])))
