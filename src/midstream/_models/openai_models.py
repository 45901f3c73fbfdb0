"""What OpenAI's two wires share, behind any base URL."""

import re

from pydantic_core import to_json

from midstream._core.messages import GadgetCall
from midstream._core.model import Request
from midstream._core.usage import Usage
from midstream._models.schemas import Json, openai_output
from midstream._models.wire import Target, call_name, effort, enforceable_schema, temperature


def generation(target: Target) -> float | None:
    """The GPT version, with the o-series as 5; None for a model that is not OpenAI's."""
    name = re.match(r"(?:ft:)?(?:gpt-(\d+(?:\.\d+)?)|o\d)", target.model)
    if target.host.name != "openai" or not (name or target.official):
        return None
    return float(name[1]) if name and name[1] else 5


def accepted_temperature(request: Request, target: Target) -> float | None:
    reasons = (generation(target) or 0) >= 5 and "chat" not in target.model
    switched_off = request.reasoning is not None and effort(request.reasoning) == "none"
    return temperature(request, refused=reasons and not switched_off)


def output_format(request: Request, target: Target) -> Json | None:
    """Other servers enforce a schema by a grammar, which leaves the model no way to call a tool."""
    schema = enforceable_schema(request, beside_tools=generation(target) is not None)
    if schema is None or not target.host.enforces_schemas or re.match(r"gpt-(3|4-|4$)", target.model):
        return None
    strict = openai_output(schema)
    return strict and {"name": "answer", "schema": strict, "strict": True}


def function(call: GadgetCall) -> Json:
    return {"name": call_name(call.gadget_name), "arguments": to_json(call.parameters).decode()}


def usage(counts: Json, input: str, output: str) -> Usage:
    """The wires differ only in their words for `input` and `output`."""
    read, written = counts.get(f"{input}_tokens") or 0, counts.get(f"{output}_tokens") or 0
    cache = counts.get(f"{input}_tokens_details") or {}
    thought = (counts.get(f"{output}_tokens_details") or {}).get("reasoning_tokens") or 0
    if counts.get("total_tokens") == read + written + thought:
        written += thought  # Some hosts count reasoning beside the output, not in it.
    return Usage(
        read, written, cache.get("cached_tokens") or 0, cache.get("cache_write_tokens") or 0, thought
    )
