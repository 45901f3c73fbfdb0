"""A weather report in a nested shorthand schema, printed as it is written. It needs no key."""

import asyncio

from midstream import Agent

REPORT = {
    "weather": {
        "type": "object",
        "items": {
            "temperature": {"type": "string"},
            "humidity": {"type": "string"},
            "conditions": {"type": "string"},
        },
    }
}


async def main() -> None:
    stream = await Agent().stream_object(
        messages=["Make up a short weather report for a spring day in Lisbon."], structured_output=REPORT
    )
    async for chunk in stream.text_stream:
        print(chunk, end="", flush=True)
    report = await stream.object
    print(f"\nConditions: {report['weather']['conditions']}")


if __name__ == "__main__":
    asyncio.run(main())
