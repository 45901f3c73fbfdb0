"""Schemas pasted from an OpenAPI 3.0 document mean what their authors meant, checked and sent."""

import json
from datetime import date

import jsonschema
import pytest
from schemas.test_sending import echo, nodes, sent
from support.runs import scripted
from support.server import MODELS, WIRES, Server, block

from midstream import Agent, Midstream, UsageError


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
NULLABLE = {"nullable": True}
COMPONENTS = {
    "schemas": {
        "User": {"type": "object", "properties": {"name": TEXT}, "required": ["name"], "xml": {"name": "u"}},
        "Text": TEXT | NULLABLE,
        "Number": NUMBER | NULLABLE,
        "Cat": {"type": "object", "properties": {"kind": TEXT, "lives": NUMBER}},
        "Dog": {"type": "object", "properties": {"kind": TEXT, "barks": {"type": "boolean"}}},
        "Unused": {"type": "a fault that nothing refers to"},
    }
}
USER = {"name": "Ada"}
# A field that takes null, another value that it takes, and one that it refuses.
PLACEMENTS = [
    (TEXT | NULLABLE, "a", 1),
    (TEXT | {"x-nullable": True}, "a", 1),
    ({"type": "string", "enum": ["a"], **NULLABLE}, "a", "b"),
    ({"type": "string", "enum": ["a", None], **NULLABLE}, "a", "b"),
    ({"enum": ["a"], **NULLABLE}, "a", "b"),
    ({"type": "array", "items": TEXT | NULLABLE, **NULLABLE}, ["a", None], [1]),
    ({"type": "object", "additionalProperties": ref("Number"), **NULLABLE}, {"a": None}, {"a": "b"}),
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True, **NULLABLE}, 1, 0),
    (ref("Text"), "a", 1),
    (ref("User") | NULLABLE, USER, {}),
    ({"allOf": [ref("User")], **NULLABLE}, USER, {}),
    ({"type": "object", "allOf": [ref("User")], **NULLABLE}, USER, {}),
    ({"allOf": [ref("User"), NULLABLE]}, USER, {}),
    ({"oneOf": [ref("User"), NUMBER], **NULLABLE}, 1, "a"),
    ({"anyOf": [ref("User"), NUMBER], **NULLABLE}, 1, "a"),
    ({"oneOf": [ref("User"), NULLABLE]}, USER, "a"),
    ({"oneOf": [ref("User"), {"type": "object", "enum": [None], **NULLABLE}]}, USER, {}),
    ({"oneOf": [TEXT | NULLABLE, NUMBER | NULLABLE]}, 1, []),
    ({"oneOf": [ref("Text"), ref("Number")]}, 1, []),
]


def body(field, **more):
    return {"type": "object", "properties": {"value": field}, "components": COMPONENTS, **more}


@pytest.mark.parametrize(("field", "good", "bad"), PLACEMENTS)
async def test_a_null_reaches_the_function_and_the_other_rules_hold(field, good, bad):
    optional, required = echo(body(field)), echo(body(field, required=["value"]))
    for gadget, value in ((optional, None), (required, None), (required, good)):
        assert json.loads((await gadget.invoke({"value": value})).text) == {"value": value}
    assert (await required.invoke({"value": bad})).status == "error"
    answer = await scripted('{"value": null}').run("Go", output=body(field, required=["value"]))
    assert answer.object == {"value": None}


@pytest.mark.parametrize("wire", WIRES)
async def test_what_is_sent_is_plain_json_schema_that_takes_the_null(wire):
    fields = {f"f{number}": field for number, (field, _, _) in enumerate(PLACEMENTS)}
    fields["day"] = {"type": "string", "nullable": False, "example": date(2027, 1, 31)}
    (schema,) = await sent(wire, echo({"properties": fields, "components": COMPONENTS}))
    jsonschema.Draft202012Validator.check_schema(schema)
    foreign = {"nullable", "x-nullable", "example", "components", "xml"}
    assert [node for node in nodes(schema) if node.keys() & foreign] == []
    assert "2027-01-31" in json.dumps(schema["properties"]["day"])
    fits = jsonschema.Draft202012Validator(schema).is_valid
    for name, (_, good, _) in zip(fields, PLACEMENTS, strict=False):
        assert (fits({name: None}), fits({name: good})) == (True, True), name
    assert not fits({"day": None})


@pytest.mark.parametrize("wire", WIRES)
async def test_a_provider_that_enforces_the_answer_allows_the_null(wire):
    fields = {"text": ref("Text"), "user": {"allOf": [ref("User")], **NULLABLE}}
    output = {"type": "object", "properties": fields, "required": [*fields], "components": COMPONENTS}
    answer = dict.fromkeys(fields)
    with Server([json.dumps(answer)]) as server:
        result = await Agent(MODELS[wire], client=Midstream(base_url=server.url)).run("Go", output=output)
    (enforced,) = [node for node in nodes(server.requests[0].body) if "$defs" in node]
    jsonschema.validate(answer, enforced)
    assert result.object == answer


async def test_a_null_in_a_block_is_null():
    fields = {"count": ref("Number"), "user": ref("User") | NULLABLE}
    gadget = echo({"properties": fields, "components": COMPONENTS})
    agent = scripted(
        block("echo", dict.fromkeys(fields, "null")), "Done", gadgets=[gadget], protocol="blocks"
    )
    assert (await agent.run("Go")).gadget_results[0].text == '{"count":null,"user":null}'


async def test_a_field_may_be_called_nullable_or_example():
    gadget = echo({"properties": {"nullable": {"type": "boolean"}, "example": TEXT, "components": TEXT}})
    (schema,) = await sent("anthropic", gadget)
    assert list(schema["properties"]) == ["nullable", "example", "components"]


async def test_a_nullable_body_keeps_its_required_parameters():
    (schema,) = await sent("anthropic", echo({"allOf": [ref("User")], "components": COMPONENTS, **NULLABLE}))
    assert (list(schema["properties"]), schema["required"]) == (["name"], ["name"])


async def test_a_wrong_value_in_a_nullable_field_is_told_what_is_wrong():
    result = await echo(body(ref("User") | NULLABLE)).invoke({"value": {"name": 1}})
    assert "value/name: 1 is not of type 'string'" in result.error


async def test_branches_may_overlap_under_a_discriminator():
    tag = {"propertyName": "kind", "mapping": {"cat": ref("Cat")["$ref"]}}
    gadget = echo(body({"oneOf": [ref("Cat"), ref("Dog")], "discriminator": tag}))
    assert (await gadget.invoke({"value": {"kind": "cat", "lives": 9}})).status == "ok"
    assert "#/components" not in json.dumps(await sent("anthropic", gadget))


async def test_a_read_only_field_is_required_of_an_answer_but_not_of_a_call():
    schema = {"properties": {"id": NUMBER | {"readOnly": True}, "name": TEXT}, "required": ["id", "name"]}
    assert [(await echo(schema).invoke(given)).status for given in (USER, {})] == ["ok", "error"]
    result = await scripted(json.dumps(USER), json.dumps({"id": 1, **USER})).run("Go", output=schema)
    assert result.object["id"] == 1


def test_missing_components_are_asked_for():
    with pytest.raises(UsageError, match="your document's 'components'"):
        echo({"properties": {"user": ref("User")}})
