"""What the scripted model says. The server writes a scene, and the output is checked against the same one.

A job's prompt names its scene, so one server and one agent serve every job.
"""

import json
from functools import lru_cache
from typing import NamedTuple

# The server puts its clock in place of this as it writes.
NOW = "@" * 20
WORDS = ["The ", "sun ", "set ", "and ", "all ", "was ", "fine", ".\n\n"]


class Job(NamedTuple):
    scene: str
    size: int
    gap: float = 0.0  # seconds between deltas; with none, they queue up
    run: str = "0"

    @property
    def prompt(self):
        return f"<job {self.scene} {self.size} {self.gap} {self.run}>"


class Call(NamedTuple):
    """A call of a gadget that takes `text`."""

    gadget: str
    text: str
    seconds: float = 0.0  # how long it takes to write


def words(count):
    return [WORDS[index % len(WORDS)] for index in range(count)]


def pieces(text, length=4):
    return [text[start : start + length] for start in range(0, len(text), length)]


def shaped(shape, size):
    """An object whose JSON has about `size` characters."""
    if shape == "string":
        return {"text": "".join(words(size * 32 // 33 // 4))}
    if shape == "wide":
        return {"counts": {f"key{index:07}": index % 900 + 100 for index in range(size // 19)}}
    items = [
        {"id": f"{index:07}", "name": "a small part", "stock": index % 10} for index in range(size // 55)
    ]
    return {"items": items} if shape == "list" else items


@lru_cache(maxsize=8)
def replies(scene, size):
    """A list of replies. Each is a list of text deltas, calls and pauses in seconds."""
    match scene:
        case "text" | "chat":
            return [words(size)]
        case "steps":
            return [*([Call("echo", f"step {step}")] for step in range(size)), ["Done."]]
        case "pages":
            return [*([Call("fetch", f"step {step}")] for step in range(size)), ["Done."]]
        case "crash":  # here and below, `size` tells the runs apart
            return [[Call("act", f"{kind} {size}") for kind in ("quick", "slow a", "slow b")]]
        case "approval":
            return [[Call("pay", f"bill {size}")]]
        case "long":
            return [*([Call("echo", f"{step} " + "x" * 400)] for step in range(size)), ["Done."]]
        case "calls":
            return [[Call("echo", f"call {call}") for call in range(size)], ["Done."]]
        case "argument":
            return [[Call("echo", "".join(words(size // 4)))], ["Done."]]
        case "latency":
            return [[Call("echo", NOW, 0.005), 0.005, Call("echo", NOW, 0.005), 0.005]] * size + [["Done."]]
        case "overlap":
            slot = size / 1000  # each call takes this long to write, and so does the answer
            calls = [Call("wait", f"{slot * slots:g}", slot) for slots in (4, 3, 2, 1)]
            return [calls, [item for word in words(10) for item in (slot / 10, word)]]
        case "list" | "string" | "wide":
            return [pieces(json.dumps(shaped(scene, size)))]
        case "elements":
            return [pieces(json.dumps(shaped(scene, size)), 40)]


def expected(job):
    """The text that a run must give, and the texts of the calls that it must make."""
    items = [item for reply in replies(job.scene, job.size) for item in reply]
    text = "".join(item for item in items if isinstance(item, str))
    return text, [item.text for item in items if isinstance(item, Call)]
