"""Each library's streaming agent, at the cheapest settings that we found, with telemetry and tracing off.

A contender takes the server's URL and the gadgets, and returns `ask(prompt, on_text)`. It does its own
imports, so that start-up can be timed. All but midstream speak Chat Completions only.
"""

KEY = "loopback-key-for-benchmarks"
MAX_STEPS = 10_000
MODELS = {
    "chat": "openai-chat:gpt-4o",
    "responses": "openai-responses:gpt-5.4",
    "anthropic": "anthropic:claude-haiku-4-5",
    "gemini": "gemini:gemini-3.5-flash",
}

# OpenAI's SDK streams more cheaply over aiohttp than over its usual transport, but then starts later.
over_aiohttp = True


async def example(text: str) -> str:
    """Repeat a text.

    Args:
        text: What to repeat.
    """
    return text


def midstream_agent(url, gadgets=(), wire="chat", protocol="native", **options):
    from midstream import Agent, Midstream

    client = Midstream(base_url=url, api_key=KEY)
    return Agent(
        MODELS[wire], client=client, gadgets=gadgets, protocol=protocol, max_steps=MAX_STEPS, **options
    )


def midstream(url, gadgets, **options):
    agent = midstream_agent(url, gadgets, **options)

    async def ask(prompt, on_text):
        async for event in agent.run(prompt):
            if event.type == "text":
                on_text(event.content)

    return ask


def floor(url, gadgets):
    """The least that reads a stream's text: no calls, no history, no errors."""
    import aiohttp
    from pydantic_core import from_json

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def ask(prompt, on_text, after_read=None):
        body = {"model": "gpt-4o", "stream": True, "messages": [{"role": "user", "content": prompt}]}
        async with session.post(f"{url}/chat/completions", json=body) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        choices = from_json(line[6:])["choices"]
                        if choices and (text := choices[0]["delta"].get("content")):
                            on_text(text)
                if after_read:
                    after_read()

    return ask


def transport():
    from openai import DefaultAioHttpClient

    return DefaultAioHttpClient() if over_aiohttp else None


def openai_client(url):
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=url, api_key=KEY, http_client=transport())


def openai_loop(url, gadgets):
    import asyncio
    import json

    client = openai_client(url)
    by_name = {gadget.__name__: gadget for gadget in gadgets}
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    tools = [
        {"type": "function", "function": {"name": name, "description": gadget.__doc__, "parameters": schema}}
        for name, gadget in by_name.items()
    ]

    async def result(call):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        return {"role": "tool", "tool_call_id": call["id"], "content": await by_name[name](**arguments)}

    async def ask(prompt, on_text):
        messages = [{"role": "user", "content": prompt}]
        while True:
            calls = []
            stream = await client.chat.completions.create(
                model="gpt-4o", messages=messages, tools=tools, stream=True
            )
            async for chunk in stream:
                for choice in chunk.choices:
                    if choice.delta.content:
                        on_text(choice.delta.content)
                    for piece in choice.delta.tool_calls or ():
                        if piece.id:
                            function = {"name": piece.function.name, "arguments": ""}
                            calls.append({"id": piece.id, "type": "function", "function": function})
                        calls[piece.index]["function"]["arguments"] += piece.function.arguments
            if not calls:
                return
            messages += [
                {"role": "assistant", "tool_calls": calls},
                *await asyncio.gather(*map(result, calls)),
            ]

    return ask


def agno(url, gadgets):
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id="gpt-4o", async_client=openai_client(url))
    agent = Agent(model=model, tools=gadgets, telemetry=False)

    async def ask(prompt, on_text):
        async for event in agent.arun(prompt, stream=True):
            if event.event == "RunContent" and event.content:
                on_text(event.content)

    return ask


def pydantic_ai_model(url):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=openai_client(url)))


def pydantic_ai(url, gadgets):
    from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits

    agent, limits = Agent(pydantic_ai_model(url), tools=gadgets), UsageLimits(request_limit=MAX_STEPS)

    async def ask(prompt, on_text):
        async def handle(context, events):  # cheaper than run_stream_events, run_stream and iter
            async for event in events:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    on_text(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    on_text(event.part.content)

        await agent.run(prompt, usage_limits=limits, event_stream_handler=handle)

    return ask


def openai_agents(url, gadgets):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("gpt-4o", openai_client(url))
    agent = Agent(name="Assistant", model=model, tools=[function_tool(gadget) for gadget in gadgets])

    async def ask(prompt, on_text):
        async for event in Runner.run_streamed(agent, prompt, max_turns=MAX_STEPS).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                on_text(event.data.delta)

    return ask


def langchain_model(url):
    from langchain_openai import ChatOpenAI

    # Its timeout for a stalled stream, which is on unless turned off, is a large share of a chunk's cost.
    return ChatOpenAI(
        model="gpt-4o", base_url=url, api_key=KEY, http_async_client=transport(), stream_chunk_timeout=None
    )


def langchain(url, gadgets):
    from langchain.agents import create_agent

    agent = create_agent(langchain_model(url), tools=gadgets)

    async def ask(prompt, on_text):
        state = {"messages": [{"role": "user", "content": prompt}]}
        async for chunk, origin in agent.astream(
            state, {"recursion_limit": MAX_STEPS}, stream_mode="messages"
        ):
            if chunk.content and origin["langgraph_node"] == "model":
                on_text(chunk.content)

    return ask
