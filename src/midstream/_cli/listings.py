"""The commands that need no model: `models`, and `gadget list`, `info` and `run`."""

import json
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from midstream import Gadget, UsageError, model_catalog
from midstream._cli.agent.coding_agent import open_coding_agent
from midstream._cli.display.screen import Screen
from midstream._cli.display.tables import columns, gadget_rows
from midstream._cli.folders import config_path
from midstream._cli.process.lifecycle import Code, warn
from midstream._cli.settings import load_settings
from midstream._cli.text import nearest, visible

_TRAITS = {"needs_approval": "asks first", "exclusive": "runs alone", "idempotent": "is safe to repeat"}


async def list_models(model: str | None) -> Code:
    catalog = model_catalog()
    default = load_settings({"model": model}).model or catalog.default or "none: set a key or name a model"
    keys = [(name, "has a key" if has else "no key") for name, has in catalog.providers_with_keys.items()]
    overview = [("Default", catalog.aliases.get(default, default)), ("Config", str(config_path()))]
    _show(columns(overview), "", columns(catalog.aliases.items()), "", columns(keys))
    return Code.DONE


async def list_gadgets(flags: Mapping[str, Any]) -> Code:
    async with _gadgets(flags) as gadgets:
        rows = gadget_rows(gadgets)
    _show(columns(rows))
    return Code.DONE


async def describe_gadget(name: str, flags: Mapping[str, Any]) -> Code:
    async with _gadgets(flags) as gadgets:
        gadget = _named(name, gadgets)
    required = gadget.schema.get("required", ())
    rows = [
        (key, _kind(schema, required=key in required), schema.get("description", ""))
        for key, schema in _properties(gadget).items()
    ]
    traits = [words for option, words in _TRAITS.items() if getattr(gadget, option)]
    traits += [] if gadget.eager else ["waits for the reply to end"]
    traits += [f"times out after {gadget.timeout:g}s"] if gadget.timeout else []
    _show(
        Text(gadget.name, "bold"),
        *([Text(visible(gadget.description))] if gadget.description else []),
        *([Text(f"It {' and '.join(traits)}.", "dim")] if traits else []),
        "",
        columns(rows) if rows else "It takes no parameters.",
    )
    return Code.DONE


async def run_gadget(name: str, words: list[str], flags: Mapping[str, Any]) -> Code:
    async with _gadgets(flags) as gadgets:
        gadget = _named(name, gadgets)
        result = await gadget.invoke(_parameters(gadget, words))
    if result.status != "ok":
        warn(result.text)
        return Code.FAILED
    print((visible(result.text) if sys.stdout.isatty() else result.text).removesuffix("\n"))
    return Code.DONE


def _show(*parts: RenderableType) -> None:
    screen = Screen(sys.stdout, live=False)
    for part in parts:
        screen.print(part)


@asynccontextmanager
async def _gadgets(flags: Mapping[str, Any]) -> AsyncIterator[Sequence[Gadget]]:
    """No model makes a call here, so the rules play no part."""
    settings = replace(load_settings(flags), allow=(), deny=())
    async with open_coding_agent(settings, can_ask=False) as coding:
        yield [coding.policy.guarded(gadget) for gadget in await coding.gadgets()]


def _named(name: str, gadgets: Sequence[Gadget]) -> Gadget:
    by_name = {gadget.name: gadget for gadget in gadgets}
    if name not in by_name:
        raise UsageError(f"There is no gadget {name!r}. {nearest(name, by_name)}")
    return by_name[name]


def _properties(gadget: Gadget) -> dict[str, dict[str, Any]]:
    properties = gadget.schema.get("properties", {})
    return {key: schema if isinstance(schema, dict) else {} for key, schema in properties.items()}


def _types(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return []
    kind = schema.get("type", [])
    if kind == "array" and len(items := _types(schema.get("items"))) == 1:
        kind = f"array of {items[0]}"
    options = [name for option in schema.get("anyOf", ()) for name in _types(option)]
    return [kind] if isinstance(kind, str) else [*kind, *options]


def _kind(schema: dict[str, Any], *, required: bool) -> str:
    names = [json.dumps(value) for value in schema.get("enum", ())] or _types(schema)
    kind = " or ".join(names) or "JSON"
    if "default" in schema:
        return f"{kind} = {json.dumps(schema['default'], ensure_ascii=False)}"
    return kind if required else f"{kind}, optional"


def _parameters(gadget: Gadget, words: list[str]) -> dict[str, Any]:
    """A value is JSON, unless a string is wanted or it reads as nothing else."""
    parameters: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if word.lstrip().startswith("{"):
            try:
                parameters |= json.loads(word)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"The parameters are not valid JSON: {error}.") from None
        elif not equals:
            raise UsageError(
                f"Write {word!r} as KEY=VALUE. `midstream gadget info {gadget.name}` has the keys."
            )
        else:
            parameters[key] = value
            if "string" not in _types(_properties(gadget).get(key)):
                with suppress(ValueError, RecursionError):
                    parameters[key] = json.loads(value)
    return parameters
