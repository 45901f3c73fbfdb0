"""Every word that the block protocol says to a model."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_json

from midstream._core.messages import GadgetResult
from midstream._core.model import GadgetSpec, Markers
from midstream._parsing.blocks import BlockHeader, write_block

_FORMAT = """\
You can use gadgets. To call one, write a block in your reply, with each marker at the start of a line:

{start}GadgetName
{argument}parameter_name
the value, exactly as it is, with no quotes, over as many lines as it needs
{end}

- A call starts as soon as its block ends. Its result comes in the next message: never write one yourself.
- You can make several calls in one reply. To run one only after others have succeeded, give them ids \
and list those last: {start}GadgetName:my_id:earlier_id,other_id
- Write a number, boolean, list or object as JSON. Or give its parts by path, as in {argument}options/tags/0
- If a line of a value would start with a marker, put a backslash before it.
- When you need no gadget, just answer.

The gadgets:"""


def instructions(gadgets: Sequence[GadgetSpec], markers: Markers) -> str:
    format_text = _FORMAT.format(start=markers.start, argument=markers.argument, end=markers.end)
    return "\n\n".join([format_text, *(_describe(gadget, markers) for gadget in gadgets)])


def results(outcomes: Iterable[GadgetResult]) -> str:
    return "\n\n".join(
        f"Result of {outcome.gadget_name} ({outcome.invocation_id}, {outcome.status}):\n{outcome.text}"
        for outcome in outcomes
    )


def malformed(problem: str, markers: Markers) -> str:
    return (
        f"The block is malformed. {problem} Write the call again, with each parameter as a line "
        f"{markers.argument}name and its value on the lines below."
    )


def _describe(gadget: GadgetSpec, markers: Markers) -> str:
    """A model copies the notation that it sees, so each gadget is shown as a block."""
    required = gadget.schema.get("required", ())
    arguments = [
        (name, _placeholder(schema, name in required))
        for name, schema in gadget.schema.get("properties", {}).items()
    ]
    lines = [f"{gadget.name}: {gadget.description}", write_block(BlockHeader(gadget.name), arguments, markers)]
    if definitions := gadget.schema.get("$defs"):
        lines.append(f"$defs: {to_json(definitions).decode()}")
    return "\n".join(lines)


def _placeholder(schema: Any, required: bool) -> str:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = rest.pop("description", "")
    kind = rest["type"] if rest.keys() == {"type"} else to_json(rest).decode()
    return f"<{'' if required else 'optional '}{kind}{': ' if description else ''}{description}>"
