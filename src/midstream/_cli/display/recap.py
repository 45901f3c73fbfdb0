"""The end of a saved chat, shown when it is taken up again."""

from collections.abc import Sequence

from rich.text import Text

from midstream import Message
from midstream._cli.display.calls import summary_line
from midstream._cli.display.markdown import StreamedMarkdown
from midstream._cli.display.screen import Screen
from midstream._cli.text import counted, visible
from midstream._core.excerpts import shorten

_TURNS = 3
_CALLS_OF_A_TURN = 5
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 300, 2_000


def recent_turns(messages: Sequence[Message], screen: Screen) -> list[str]:
    """Of each: what was typed, its last few calls, and the last that the model said."""
    starts = [n for n, message in enumerate(messages) if message.role == "user" and not message.by_library]
    starts, lines = starts[-_TURNS:], []
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        turn = messages[start:end]
        lines += [
            "",
            *screen.lines(Text(f"> {visible(shorten(typed(turn[0]), _PROMPT_CHARACTERS))}", "bold")),
        ]
        if results := [result for message in turn for result in message.results]:
            earlier = len(results) - _CALLS_OF_A_TURN
            lines += [
                "",
                *(screen.lines(Text(f"… {counted(earlier, 'earlier call')}", "dim")) if earlier > 0 else ()),
            ]
            lines += [
                line for result in results[-_CALLS_OF_A_TURN:] for line in screen.lines(summary_line(result))
            ]
        said = next((m.text for m in reversed(turn) if m.role == "assistant" and m.text.strip()), "")
        markdown = StreamedMarkdown(screen)
        markdown.add(shorten(said, _ANSWER_CHARACTERS))
        lines += markdown.end()
    return lines


def typed(message: Message) -> str:
    """The user's words come last, after all that was attached."""
    return next((part.text for part in reversed(message.parts) if part.type == "text"), "")
