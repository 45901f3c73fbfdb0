"""Score the embedded model's calls on cases from the Berkeley Function Calling Leaderboard.

    python benchmarks/bfcl.py [--only midstream|baseline] [--model local:...] [--cases FILE] [--tiny]

The baseline is the same model and engine, with the JSON function-calling prompt from the default
model's card and no grammar. A case is right when the first reply makes exactly the expected calls.
"""

import argparse
import asyncio
import json
import re
from collections import Counter
from pathlib import Path

from huggingface_hub import hf_hub_download

from midstream import Agent, Gadget

CASES = Path(__file__).resolve().parents[2] / "shared" / "bfcl" / "cases.jsonl"
CARD = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TINY_MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"


async def midstream(agent, case):
    """The first reply's calls, and whether one was cut off, unreadable or against its schema."""
    gadgets = [
        Gadget(name=f["name"], description=f["description"], schema=f["parameters"], execute=lambda **_: "ok")
        for f in case["functions"]
    ]
    result = await agent.with_gadgets(*gadgets).run(question(case))
    calls = [(outcome.gadget_name, outcome.parameters) for outcome in result.gadget_results]
    cut_off = result.stop_reason == "length" and bool(calls)
    return calls, cut_off or any(outcome.status != "ok" for outcome in result.gadget_results)


async def baseline(agent, case):
    """The first reply's calls, and whether they were unreadable."""
    tools = json.dumps([{"type": "function", "function": function} for function in case["functions"]])
    text = (
        await agent.with_system_prompt(card_prompt().replace("{{ tools }}", tools)).run(question(case))
    ).text
    if "<tool_call>" not in text:
        return [], False
    try:
        written = json.loads(re.search(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)[1])
        return [(call["name"], dict(call["arguments"])) for call in written], False
    except (ValueError, TypeError, KeyError):
        return [], True


def card_prompt():
    card = Path(hf_hub_download(CARD, "README.md")).read_text(encoding="utf-8")
    return re.search(r'system_prompt = Template\("""(.*?)"""', card, re.DOTALL)[1]


def question(case):
    return [message["content"] for message in case["messages"]]


def is_right(calls, expected):
    """Whether the calls can be paired off with the expected ones, in any order."""
    if not calls or len(calls) != len(expected):
        return len(calls) == len(expected)
    name, parameters = calls[0]
    return any(
        name == want["name"]
        and fits(parameters, want["accepted"])
        and is_right(calls[1:], expected[:index] + expected[index + 1 :])
        for index, want in enumerate(expected)
    )


def fits(given, accepted):
    return given.keys() <= accepted.keys() and all(
        any(same(given[name], value) for value in values) if name in given else "" in values
        for name, values in accepted.items()
    )


def same(given, wanted):
    if isinstance(wanted, dict):
        return isinstance(given, dict) and fits(given, wanted)
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(same, given, wanted))
    if isinstance(wanted, str):
        return isinstance(given, str) and plain(given) == plain(wanted)
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def plain(text):
    return re.sub(r"[ ,./\-_*^]", "", text).lower()


async def score(contender, agent, cases):
    right, malformed = Counter(), 0
    for case in cases:
        calls, broken = await contender(agent, case)
        passed = not broken and is_right(calls, case["calls"])
        right[case["category"]] += passed
        malformed += broken
        verdict = "malformed" if broken else "right" if passed else "wrong"
        print(contender.__name__, case["id"], verdict, json.dumps(calls), flush=True)
    totals = Counter(case["category"] for case in cases)
    cells = [f"{category} {right[category]}/{total}" for category, total in totals.items()]
    return (
        f"{contender.__name__}: {', '.join(cells)}; all {right.total()}/{len(cases)}; malformed {malformed}"
    )


async def main():
    contenders = {"midstream": midstream, "baseline": baseline}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=Path, default=CASES, help="a JSON Lines file of cases")
    parser.add_argument("--model", default="local")
    parser.add_argument("--only", choices=contenders)
    parser.add_argument("--tiny", action="store_true", help="one case on the 360M model")
    options = parser.parse_args()
    if not options.cases.is_file():
        parser.error(f"{options.cases} is missing. Name the cases with --cases.")
    cases = [json.loads(line) for line in options.cases.read_text(encoding="utf-8").splitlines() if line]
    agent = Agent(options.model, max_steps=1, max_tokens=320)
    if options.tiny:
        agent, cases = Agent(TINY_MODEL, max_steps=1, max_tokens=64), cases[:1]
    chosen = [contenders[options.only]] if options.only else contenders.values()
    print("", *[await score(contender, agent, cases) for contender in chosen], sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
