"""A server's resources and prompts, as a model reads them. Each docstring is a gadget's description."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from midstream import Document, Image
from midstream.integrations.mcp._content import Json, part_of
from midstream.integrations.mcp._session import Session


async def list_resources(session: Session) -> list[Json]:
    """List the documents and data that this server offers. In a uriTemplate, fill in each {variable}."""
    found: list[BaseModel] = [*await session.resources(), *await session.resource_templates()]
    return [_data(one, "uri", "uri_template", "name", "description", "mime_type") for one in found]


async def read_resource(session: Session, uri: str) -> list[str | Image | Document] | str:
    """Read one of this server's resources: one that it lists, or one that a result links to."""
    contents = (await session.client.read_resource(uri)).contents
    blocks = [_data(one) for one in contents]
    if len(blocks) == 1 and "text" in blocks[0]:
        return str(blocks[0]["text"])
    return _joined([part_of({"resource": block}) for block in blocks])


async def list_prompts(session: Session) -> list[Json]:
    """List this server's prompts, which are ready-made instructions, and the arguments of each."""
    return [_data(one, "name", "description", "arguments") for one in await session.prompts()]


async def get_prompt(
    session: Session, name: str, arguments: dict[str, str] | None = None
) -> list[str | Image | Document] | str:
    """Get the text of one of this server's prompts."""
    return _joined(await prompt_parts(session, name, arguments))


async def prompt_parts(
    session: Session, name: str, arguments: dict[str, str] | None
) -> list[str | Image | Document]:
    """A prompt as one user's message. If it is a dialogue, each turn says whose it is."""
    messages = (await session.client.get_prompt(name, arguments)).messages
    is_dialogue = any(message.role != "user" for message in messages)
    parts: list[str | Image | Document] = []
    for message in messages:
        part = part_of(_data(message.content))
        if is_dialogue and isinstance(part, str):
            part = f"[{message.role}]\n{part}"
        if parts and isinstance(parts[-1], str) and isinstance(part, str):
            parts[-1] += f"\n\n{part}"
        elif part:
            parts.append(part)
    return parts


def _data(item: BaseModel, *fields: str) -> Json:
    return item.model_dump(mode="json", by_alias=True, exclude_none=True, include=set(fields) or None)


def _joined(parts: list[str | Image | Document]) -> list[str | Image | Document] | str:
    text = "\n".join(part for part in parts if isinstance(part, str))
    media = [part for part in parts if not isinstance(part, str)]
    return [text, *media] if media else text


BY_KIND: dict[str, tuple[Callable[..., Any], ...]] = {
    "resources": (list_resources, read_resource),
    "prompts": (list_prompts, get_prompt),
}
