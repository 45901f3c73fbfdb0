"""Our client or our server under the official suite: `python mcp_conformance.py SUITE SIDE VERSION OUTPUT`.

The suite's servers listen on every interface, so this refuses to run where there is any but the loopback.
"""

import asyncio
import json
import socket
import sys
import tempfile
from pathlib import Path

import httpx2
from integrations.hosting import hosted
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
from mcp.client.oauth import (
    ClientCredentialsAuth,
    InMemoryOAuthStore,
    OAuthApp,
    RegisteredClient,
    ServerSettings,
    jwt_bearer,
)
from support.runs import call, scripted

from midstream import Document, Gadget, GadgetContext, Image
from midstream.integrations.mcp import OAuth, connect, http_app

# The suite starts a client for each scenario. This one hands its work to us, which saves a second of imports.
RELAY = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as driver:
    context = os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")
    given = [os.environ["MCP_CONFORMANCE_SCENARIO"], sys.argv[2], context]
    driver.sendall(json.dumps(given).encode() + b"\\n")
    sys.exit(driver.makefile().read() or None)
"""
SAMPLES = {"number": 2, "integer": 2, "string": "text", "boolean": True}


async def browse(url):
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        await browser.get(url)


async def authorization(scenario, url, context, folder):
    """A user's login is ours. For a machine's, we pass on the SDK's."""
    client = {key: context[key] for key in ("client_id", "client_secret") if key in context}
    if not client or "issuer" in context:
        document = "https://conformance-test.local/client-metadata.json"
        return OAuth(
            folder, open_url=browse, client_metadata_url=document, issuer=context.get("issuer"), **client
        )
    found = await OAuthApp("test", store=InMemoryOAuthStore()).auth(url, user_id="test").discover()
    issuer = found.authorization_server.issuer
    if "private_key_pem" in context:
        name, key = context["client_id"], context["private_key_pem"]
        signed = SignedJWTParameters(issuer=name, subject=name, signing_key=key, signing_algorithm="ES256")
        client["assertion_provider"] = signed.create_assertion_provider()
    if "client-credentials" in scenario:
        return ClientCredentialsAuth(url, issuer=issuer, scopes=[], **client)

    async def assertion(grant):
        if "valid_jwt" in context:
            return context["valid_jwt"]
        exchange = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": context["idp_id_token"],
            "client_id": context["idp_client_id"],
            "audience": issuer,
            "resource": grant.resource,
        }
        async with httpx2.AsyncClient() as http:
            return (await http.post(context["idp_token_endpoint"], data=exchange)).json()["access_token"]

    registered = RegisteredClient(issuer=issuer, **client)
    settings = ServerSettings(client=registered, grant=jwt_bearer(assertion), scopes=[])
    return OAuthApp("test", store=InMemoryOAuthStore(), server_settings={url: settings}).auth(
        url, user_id="test"
    )


def arguments_for(tool, server):
    if "schema" in tool.schema.get("properties", ()):  # it wants another tool's schema, as we keep it
        return {"schema": server[0].schema}
    properties = tool.schema.get("properties", {})
    return {name: SAMPLES.get(properties[name].get("type")) for name in tool.schema.get("required", ())}


async def use(scenario, url, context):
    """Have an agent call each tool, with a person who says yes and takes each default."""
    with tempfile.TemporaryDirectory() as folder:
        auth = await authorization(scenario, url, context, folder) if scenario.startswith("auth/") else None
        async with connect(url, auth=auth, timeout=60) as server:
            calls = [call(one["name"], one["arguments"]) for one in context.get("toolCalls", ())]
            calls = calls or [call(tool.name, arguments_for(tool, server)) for tool in server]
            agent = scripted(
                *([calls] if calls else []),
                "Done.",
                gadgets=list(server),
                ask_human=lambda question: "" if "empty for" in question else "yes",
                native=True,
            )
            await agent.run("Go.")
            if scenario == "http-standard-headers":
                await server.read_resource((await server.resources())[0].uri)
                await server.get_prompt((await server.prompts())[0].name)


async def as_client(run, output):
    one_at_a_time = asyncio.Lock()

    async def take(reader, writer):
        scenario, url, context = json.loads(await reader.readline())
        try:
            async with one_at_a_time:
                await use(scenario, url, json.loads(context))
        except Exception as error:  # in some scenarios, refusing to go on is right
            writer.write(repr(error).encode())
        writer.close()

    relay = output / "relay.py"
    relay.write_text(RELAY)
    async with await asyncio.start_server(take, "127.0.0.1", 0) as driver:
        command = f"{sys.executable} -IS {relay} {driver.sockets[0].getsockname()[1]}"
        await run("--command", command, "--timeout", "150000")


def served():
    picture, document = Image.from_bytes(b"\x89PNG picture"), Document.from_bytes(b"%PDF-1.4", "a.pdf")

    async def progress(context: GadgetContext):
        for percent in (0, 50, 100):
            context.progress(f"{percent}%")
            await asyncio.sleep(0.05)

    def echo(**given):
        return given

    rich = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {}, "email": {}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["address"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    }
    routed = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    bodies = {
        "test_simple_text": lambda: "Some text.",
        "test_image_content": lambda: picture,
        "test_embedded_resource": lambda: document,
        "test_multiple_content_types": lambda: ["Some text.", picture, document],
        "test_error_handling": lambda: 1 / 0,
        "test_tool_with_progress": progress,
    }
    return [
        *(Gadget(execute=body, name=name, description="A sample.") for name, body in bodies.items()),
        Gadget(execute=echo, name="json_schema_2020_12_tool", description="A sample.", schema=rich),
        Gadget(execute=echo, name="routed", description="A sample.", schema=routed),
    ]


async def main(suite, side, version, output):
    async def run(*flags):
        chosen = ["--suite", "all", "--spec-version", version]
        if version in ("extensions", "backcompat"):
            chosen = ["--suite", version]
        await (
            await asyncio.create_subprocess_exec("node", suite, side, *chosen, "-o", output, *flags)
        ).wait()

    if side == "client":
        await as_client(run, Path(output))
    else:
        async with hosted(http_app(served())) as root:
            await run("--url", f"{root}/mcp")


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this in a network namespace that has only a loopback.")
    asyncio.run(main(*sys.argv[1:]))
