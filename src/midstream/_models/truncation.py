"""Some servers, such as Ollama, drop what does not fit their window and say nothing. Their usage shows it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from pydantic_core import to_json

from midstream._core.errors import ContextTooLongError
from midstream._core.messages import GadgetCall, GadgetResult, Message, ProviderData, Text, each_derived
from midstream._core.model import Request
from midstream._models.hosts import Target

# Tokenizers split text into words, digits and punctuation first, and give each piece a token or more.
_PIECE = re.compile(r"[^\r\n\w]?[^\W\d]{1,16}|\d{1,3}|[^\s\w]{1,64}")
_MARGIN = 0.9
_CHARACTERS_PER_TOKEN = 4.5
_SMALLEST_WINDOW = 2_048
_FEWEST_TOKENS = 16  # in a prompt, with its template
_SLACK = 32  # tokens by which a template may differ between requests


@dataclass(slots=True)
class _Size:
    pieces: int
    fewest: float  # tokens
    reasoning: int = 0  # at most, in tokens. Templates leave out that of earlier turns.
    # For a request that ended with this message: what it was, and the tokens read beyond its `fewest`.
    request: object = None
    surplus: float = 0.0


def silent_cut(request: Request, target: Target, read: int, sent_bytes: int) -> ContextTooLongError | None:
    """The error, if the server says that it read fewer tokens than the prompt can have."""
    # A small count may leave out what was cached. Ollama gives one after it has dropped a long message.
    if not request.messages or read < (
        _FEWEST_TOKENS if target.host.name == "ollama" else _SMALLEST_WINDOW // 2
    ):
        return None
    system, sizes = _system_size(request.system), each_derived(request.messages, "tokens", target, _size)
    pieces, fewest, reasoning, surplus = system.pieces, system.fewest, 0, 0.0
    for size in sizes:
        pieces, fewest, reasoning = pieces + size.pieces, fewest + size.fewest, reasoning + size.reasoning
        # An earlier request that this one extends shows what the template and the tools take.
        if size.request == (pieces, request.gadgets):
            surplus = max(surplus, size.surplus)
    # A cut within a message ends at the window, or at half of it and two tokens. That needs no margin.
    at_a_window = any(count.bit_count() == 1 for count in (read, read + 1, read - 2))
    if read < _SMALLEST_WINDOW // 2:
        is_cut = system.fewest + sizes[-1].fewest <= read < fewest and pieces > _SMALLEST_WINDOW // 2
    else:
        is_cut = read < max(fewest + surplus, pieces if at_a_window else 0)
    if is_cut:
        return ContextTooLongError(
            f"The server read only {read:,} tokens of a longer prompt, and dropped the rest. Raise its "
            "window (Ollama: OLLAMA_CONTEXT_LENGTH), and give the agent that context_window."
        )
    # A gateway may count each request with another template, and a count this large is no measure of text.
    if target.host.name == "ollama" and read < sent_bytes / 2:
        sizes[-1].request, sizes[-1].surplus = (pieces, request.gadgets), read - fewest - reasoning - _SLACK
    return None


def _text_size(text: str) -> _Size:
    pieces = _PIECE.subn("", text)[1]
    return _Size(pieces, min(pieces * _MARGIN, len(text) / _CHARACTERS_PER_TOKEN))


_system_size = lru_cache(maxsize=8)(_text_size)


def _size(message: Message) -> _Size:
    texts = [part.text for part in message.parts if isinstance(part, Text | GadgetResult)]
    calls = (part for part in message.parts if isinstance(part, GadgetCall))
    texts += (value for call in calls for value in call.parameters.values() if isinstance(value, str))
    size = _text_size("\n".join(texts))
    size.reasoning = (
        sum(len(to_json(part.data)) for part in message.parts if isinstance(part, ProviderData)) // 2
    )
    return size
