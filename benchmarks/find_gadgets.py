"""How often `FindGadgets` gives the right tool, on the Berkeley Function Calling Leaderboard (Apache-2.0).

    pip install --no-deps --target /tmp/bfcl bfcl-eval==2026.3.23
    python benchmarks/find_gadgets.py /tmp/bfcl/bfcl_eval/data [CATEGORY ...]

All the tools of a category are deferred together. The query is the user's request, word for word, and a case
is right when the tool that its answer calls is among the five. No model is asked.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path

from midstream import Agent, Gadget
from midstream.testing import ScriptedModel

TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def lines_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def as_json_schema(schema):
    """The leaderboard writes Python's names for types."""
    changed = {key: value for key, value in schema.items() if (key, value) != ("type", "any")}
    if "type" in changed:
        changed["type"] = TYPES.get(changed["type"], changed["type"])
    if "items" in changed:
        changed["items"] = as_json_schema(changed["items"])
    if "properties" in changed:
        changed["properties"] = {name: as_json_schema(of) for name, of in changed["properties"].items()}
    return changed


def gadget_name(name):
    return name.replace(".", "_")[:64]


async def score(folder, category):
    file = f"BFCL_v4_{category}.json"
    cases = lines_of(folder / file)
    answers = {line["id"]: line["ground_truth"][0] for line in lines_of(folder / "possible_answer" / file)}
    functions = {gadget_name(f["name"]): f for case in reversed(cases) for f in case["function"]}
    gadgets = [
        Gadget(
            name=name,
            description=function["description"],
            schema=as_json_schema(function["parameters"]),
            execute=lambda **_: "",
            deferred=True,
        )
        for name, function in functions.items()
    ]

    def search(request):
        first = len(request.messages) == 1
        return ScriptedModel.call("FindGadgets", {"query": request.messages[0].text}) if first else "Done"

    model = ScriptedModel(search, protocol="native")
    agent, right, started = Agent(model, gadgets=gadgets), 0, time.process_time()
    for case in cases:
        await agent.run([said["content"] for said in case["question"][0] if said["role"] == "user"])
        (wanted,) = answers[case["id"]]
        right += gadget_name(wanted) in [spec.name for spec in model.requests[-1].gadgets]
    milliseconds = (time.process_time() - started) / len(cases) * 1_000
    print(
        f"{category}: {len(gadgets)} tools, {right} of {len(cases)} right ({right / len(cases):.1%}), "
        f"{milliseconds:.0f} ms of CPU a run"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("categories", nargs="*", default=["simple_python", "multiple", "live_multiple"])
    arguments = parser.parse_args()
    for category in arguments.categories:
        asyncio.run(score(arguments.folder, category))
