"""A server's form, put to a person as plain questions: one for each field."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from jsonschema import Draft202012Validator
from mcp import types
from pydantic import TypeAdapter

from midstream import GadgetError
from midstream.integrations.mcp._content import Json, field

_TRIES = 3
_DECLINE = "decline"
_TYPES: dict[str, type] = {"boolean": bool, "integer": int, "number": float}


class _Declined(Exception):
    pass


class Person:
    """Whoever answers for one request. `run` is the same object for all the calls of one run."""

    def __init__(self, ask: Callable[[str], Awaitable[str]] | None = None, run: object = None) -> None:
        self.run = run
        self.unanswered: str | None = None  # a question that found nobody
        self._ask = ask
        self._one_form = asyncio.Lock()

    async def elicit(self, request: types.ElicitRequestParams) -> types.ElicitResult:
        try:
            async with self._one_form:
                return types.ElicitResult(action="accept", content=await self._fill(request))
        except _Declined:
            return types.ElicitResult(action="decline")
        except GadgetError:
            self.unanswered = request.message
            return types.ElicitResult(action="cancel")

    async def _fill(self, request: types.ElicitRequestParams) -> Json | None:
        if isinstance(request, types.ElicitRequestURLParams):
            await self._confirm(
                f"{request.message}\nIf you trust it, open {request.url}\nHave you finished there?"
            )
            return None
        schema = request.requested_schema
        fields = field(schema, "properties")
        if not fields:
            await self._confirm(request.message)
        content = {}
        for name in fields:
            rules, required = field(fields, name), name in (schema.get("required") or ())
            question = f"{request.message}\n{_label(name, rules, required)}"
            if (value := await self._value(question, rules, required)) is not None:
                content[name] = value
        return content

    async def _confirm(self, question: str) -> None:
        if not await self._value(f"{question} (yes or no)", {"type": "boolean"}, required=True):
            raise _Declined

    async def _value(self, question: str, rules: Json, required: bool) -> Any:
        if self._ask is None:
            raise GadgetError
        problem = ""
        for _ in range(_TRIES):
            answer = (await self._ask(problem + question)).strip()
            if answer.lower() == _DECLINE and _DECLINE not in map(str.lower, _choices(rules)):
                break
            if not answer:
                if required and rules.get("default") is None:
                    break
                return rules.get("default")
            try:
                return _parsed(answer, rules)
            except ValueError as error:
                problem = f"{error}.\n"
        raise _Declined


def _label(name: str, rules: Json, required: bool) -> str:
    hints = []
    if choices := _choices(rules):
        hints.append(f"{'any' if rules.get('type') == 'array' else 'one'} of: {', '.join(choices)}")
    elif rules.get("type") == "boolean":
        hints.append("yes or no")
    elif kind := rules.get("format") or (rules.get("type") != "string" and rules.get("type")):
        hints.append(str(kind))
    if (default := rules.get("default")) is not None:
        defaults = default if isinstance(default, list) else [default]
        named = ", ".join(words for words, value in choices.items() if value in defaults)
        hints.append(f"empty for {named or json.dumps(default, ensure_ascii=False)}")
    elif not required:
        hints.append("optional")
    title = ": ".join(str(part) for part in (rules.get("title") or name, rules.get("description")) if part)
    return f"{title} ({'; '.join([*hints, f'or {_DECLINE!r}'])})"


def _choices(rules: Json) -> dict[str, Any]:
    """Each value that is allowed, by the words for it."""
    rules = field(rules, "items") or rules
    if options := rules.get("oneOf") or rules.get("anyOf"):
        return {str(one.get("title") or one["const"]): one["const"] for one in options if "const" in one}
    values = rules.get("enum") or []
    return dict(zip(map(str, rules.get("enumNames") or values), values, strict=False))


def _parsed(answer: str, rules: Json) -> Any:
    choices = _choices(rules)
    meant = {words.lower(): value for words, value in choices.items()} | choices
    value: Any
    if rules.get("type") == "array":
        items = [answer] if answer.lower() in meant else [item.strip() for item in answer.split(",")]
        value = [meant.get(item, meant.get(item.lower(), item)) for item in items]
    elif kind := _TYPES.get(str(rules.get("type"))):
        try:
            value = TypeAdapter(kind, config={"allow_inf_nan": False}).validate_python(
                meant.get(answer, answer)
            )
        except ValueError:
            raise ValueError(f"{answer!r} is not a valid {rules['type']}") from None
    else:
        value = meant.get(answer, meant.get(answer.lower(), answer))
    # Only a form's own keywords: a `$ref` would be fetched, and a `pattern` can run for ever.
    limits = {key: rules[key] for key in rules if key.startswith(("min", "max", "format"))}
    for error in Draft202012Validator(limits, format_checker=Draft202012Validator.FORMAT_CHECKER).iter_errors(
        value
    ):
        raise ValueError(error.message)
    if choices and any(
        one not in choices.values() for one in (value if isinstance(value, list) else [value])
    ):
        raise ValueError(f"{answer!r} is not among the choices")
    return value
