"""Postponed annotations that name local types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from support.runs import call, scripted

from midstream import UsageError, gadget


class Size(BaseModel):
    text: str


class Shelf:
    class Order(enum.Enum):
        NEWEST = "newest"

    def list(self, order: Order, tags: list[str]) -> str:
        return f"{order.name} {tags}"


async def test_a_gadget_can_name_what_its_function_defines_or_imports():
    from datetime import date

    from midstream import GadgetContext

    most = 9

    class Size(BaseModel):
        number: int

    def order(size: Size, day: date, count: Annotated[int, Field(le=most)], context: GadgetContext) -> str:
        return f"{count} of {size.number} in {day.year} for {context.deps}"

    parameters = {"size": {"number": 3}, "day": "2020-01-31", "count": 2}
    result = await scripted(call("order", parameters), "Done", gadgets=[order]).run("Go", deps="me")
    assert result.gadget_results[0].result == "2 of 3 in 2020 for me"


async def test_a_method_can_name_a_type_of_its_class():
    assert (await gadget(Shelf().list).invoke({"order": "newest", "tags": ["a"]})).result == "NEWEST ['a']"


async def test_local_dataclasses_can_name_each_other():
    @dataclass
    class Leaf:
        x: int

    @dataclass
    class Branch:
        leaves: list[Leaf]

    class Tools:
        @gadget
        def first(self, branch: Branch) -> int:
            return branch.leaves[0].x

    assert (await Tools().first.invoke({"branch": {"leaves": [{"x": 4}]}})).result == "4"
    agent = scripted('[{"leaves": [{"x": 1}]}]')
    stream = agent.stream_object_sync(messages=["Go"], structured_output=list[Branch])
    assert list(stream.element_stream) == stream.object == [Branch([Leaf(1)])]


@pytest.mark.parametrize("annotation", ["enum.Nothing", "not a type", "int[str]", "Nowhere"])
def test_an_annotation_that_cannot_be_evaluated_names_its_parameter(annotation):
    def odd(value): ...

    odd.__annotations__["value"] = annotation
    with pytest.raises(UsageError, match="'value' of the gadget 'odd'"):
        gadget(odd)
