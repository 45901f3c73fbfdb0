"""A snapshot of public names, signatures and flags, so that a diff shows changes. Run this to renew it."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import typer.main

import midstream
from midstream._cli.commands import app

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
MODULES = [
    "midstream",
    "midstream.gadgets",
    "midstream.testing",
    *(f"midstream.integrations.{name}" for name in ("ag_ui", "ai_sdk", "mcp", "otel", "temporal")),
]
MADE_BY_THE_LIBRARY = (
    "Connection",
    "Conversation",
    "DurableRun",
    "GadgetContext",
    "Model",
    "ObjectStream",
    "Run",
    "SyncObjectStream",
)
PROTOCOLS = ("__aenter__", "__aiter__", "__await__", "__call__", "__iter__")


def ours(thing):
    return getattr(thing, "__module__", "").startswith("midstream")


def signature(function):
    """Names, kinds and plain defaults. Annotations are left to the type checkers."""
    parameters, unpacked = [], ""
    for parameter in inspect.signature(function).parameters.values():
        if keys := re.search(r"Unpack\[(?:\w+\.)*(\w+)\]", str(parameter.annotation)):
            unpacked = f" with {', '.join(function.__globals__[keys[1]].__annotations__)}"
        if parameter.name != "self" and not parameter.name.startswith("_"):
            default = parameter.default
            if default is not parameter.empty and not isinstance(default, str | int | float | None):
                default = ...
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...") + unpacked


def describe_class(name, cls):
    if typing.is_typeddict(cls):
        yield f"{name}: keys {', '.join(cls.__annotations__)}"
        return
    bases = [base for base in cls.__mro__ if ours(base)]
    parent = next((base for base in bases[1:] if hasattr(midstream, base.__name__)), None)
    own = bases[: bases.index(parent)] if parent else bases
    constructed = any("__init__" in vars(base) for base in own) and cls.__name__ not in MADE_BY_THE_LIBRARY
    yield (
        name + (signature(cls.__init__) if constructed else "") + (f" < {parent.__name__}" if parent else "")
    )
    members = set()
    for base in own:
        assigned = re.findall(r"self\.(\w+)(?=(?:: [^=\n]+)? = |, self\.)", inspect.getsource(base))
        members.update(vars(base), inspect.get_annotations(base), assigned)
    attributes = []
    for member in sorted(member for member in members if not member.startswith("_") or member in PROTOCOLS):
        value = getattr(cls, member, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield f"{name}.{member}{describe_call(value)}"
        else:
            attributes.append(member)
    if attributes:
        yield f"{name}: attributes {', '.join(attributes)}"


def describe_call(function):
    return signature(function) + " async" * inspect.iscoroutinefunction(function)


def describe_module(module):
    for short in sorted(module.__all__):
        name, thing = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.isclass(thing):
            yield from describe_class(name, thing) if thing.__name__ == short else [name]
        elif inspect.isfunction(thing):
            yield name + describe_call(thing)
        elif hasattr(thing, "invoke"):
            yield f"{name}: gadget {thing.name}({', '.join(thing.schema['properties'])})"
        else:
            yield name


def describe_command(name, command):
    yield name
    for parameter in command.params:
        variable = f" ${parameter.envvar}" if parameter.envvar else ""
        is_flag = parameter.opts[0].startswith("-")
        yield f"{name} {' '.join(parameter.opts) if is_flag else parameter.metavar}{variable}"
    for word, child in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {word}", child)


def surface():
    lines = [line for name in MODULES for line in describe_module(importlib.import_module(name))]
    return [*lines, *describe_command("$ midstream", typer.main.get_command(app))]


def test_the_surface_is_as_recorded():
    assert surface() == SNAPSHOT.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n", encoding="utf-8")
