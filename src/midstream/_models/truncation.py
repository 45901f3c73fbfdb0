"""Some servers, such as Ollama, drop what does not fit their window and say nothing. Their usage shows it."""

import re
from functools import lru_cache

from midstream._core.errors import ContextTooLongError
from midstream._core.messages import GadgetCall, GadgetResult, Message, Text, each_derived
from midstream._core.model import Request

_SMALLEST_WINDOW = 500
# Tokenizers split text into words, digits and punctuation first, and give each piece a token or more.
_PIECE = re.compile(r"[^\r\n\w]?[^\W\d]{1,16}|\d{1,3}|[^\s\w]{1,64}")
_MARGIN = 0.9
_CHARACTERS_PER_TOKEN = 4.5


def silent_cut(request: Request, read: int) -> ContextTooLongError | None:
    """The error, if the server says that it read fewer tokens than the prompt can have."""
    if read < _SMALLEST_WINDOW:
        return None
    sizes = [_size(request.system), *each_derived(request.messages, "pieces", None, _size_of_message)]
    pieces, characters = map(sum, zip(*sizes, strict=True))
    # A cut ends at the window, or at half of it and two tokens. Such a count needs no margin.
    at_a_window = any(count.bit_count() == 1 for count in (read, read + 1, read - 2))
    if read >= (pieces if at_a_window else min(pieces * _MARGIN, characters / _CHARACTERS_PER_TOKEN)):
        return None
    return ContextTooLongError(
        f"The server read only {read:,} tokens of a prompt of about {pieces:,} or more, and cut the rest. "
        "Raise its window (Ollama: OLLAMA_CONTEXT_LENGTH), and give the agent that context_window."
    )


@lru_cache(maxsize=8)
def _size(text: str) -> tuple[int, int]:
    return _PIECE.subn("", text)[1], len(text)


def _size_of_message(message: Message) -> tuple[int, int]:
    texts = [part.text for part in message.parts if isinstance(part, Text | GadgetResult)]
    calls = (part for part in message.parts if isinstance(part, GadgetCall))
    texts += (value for call in calls for value in call.parameters.values() if isinstance(value, str))
    return _size.__wrapped__("\n".join(texts))
