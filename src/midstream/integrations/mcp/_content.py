"""What a server sends, as text and attachments."""

from __future__ import annotations

import base64
import json
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import unquote

from midstream import Document, Image, MidstreamError
from midstream._gadget.context import RelayedError

Json: TypeAlias = dict[str, Any]


def field(holder: Json, key: str) -> Json:
    """An object that a server may have left out, or sent as something else."""
    value = holder.get(key)
    return value if isinstance(value, dict) else {}


def tool_value(result: Json, *, wrapped: bool) -> list[str | Image | Document] | str:
    """`wrapped` says that the structured content is `{"result": value}`."""
    content = result.get("content") or []
    parts = [part_of(block) for block in (content if isinstance(content, list) else [content])]
    media = [part for part in parts if not isinstance(part, str)]
    texts = [part for part in parts if isinstance(part, str) and part]
    if (structured := result.get("structuredContent")) is not None:
        unwrap = wrapped and isinstance(structured, dict)
        data = structured.get("result", structured) if unwrap else structured
        # Most servers repeat the data as text: whole, or with a block for each item of a list.
        read = [_parsed(text) for text in texts]
        others = [
            t for t, one in zip(texts, read, strict=True) if t != data and one not in (data, structured)
        ]
        texts = [] if data in (texts, read) else others
        texts.append(data if isinstance(data, str) else json.dumps(data, ensure_ascii=False))
    text = "\n".join(texts)
    if result.get("isError") is True:
        text += "".join(f"\n[{one.type}, not shown]" for one in media)
        raise RelayedError(text.strip() or "The tool failed, and gave no reason.")
    return [text, *media] if media else text


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def part_of(block: Any) -> str | Image | Document:
    match block:
        case {"text": str(text)} | str(text):
            return text
        case {"resource": {"text": str(text)} as resource}:
            return f"[resource {resource.get('uri')}]\n{text}"
        case {"resource": {"blob": str(blob)} as resource}:
            uri = str(resource.get("uri"))
            return _media(blob, unquote(uri.rpartition("/")[2])) or f"[binary resource {uri}, not shown]"
        case {"type": "resource_link"}:
            return f"[link to {block.get('name')}: {block.get('uri')}]"
        case {"data": str(data)}:
            return _media(data, "") or f"[{block.get('mimeType', block.get('type'))} content, not shown]"
    return json.dumps(block, ensure_ascii=False)


def _media(encoded: str, name: str) -> Image | Document | None:
    """Told by its bytes, since a provider refuses the whole request for one with the wrong label."""
    with suppress(ValueError, MidstreamError):
        data = base64.b64decode(encoded)
        with suppress(MidstreamError):
            return Image.from_bytes(data)
        return Document.from_bytes(data, name.strip() or "document.pdf")
    return None
