"""What a name says of an OpenAI model, on either of OpenAI's wires and behind any base URL."""

import re

from midstream._core.model import Request
from midstream._models.schemas import openai_output
from midstream._models.wire import Json, Target, effort, enforceable_schema, temperature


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
