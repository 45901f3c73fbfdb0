"""Markdown that is rendered in pieces."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midstream._cli.display.markdown import StreamedMarkdown
from midstream._cli.display.screen import Screen

BLOCKS = [
    "# A heading",
    "Some **bold** words, and a line\nthat is broken.",
    "- one\n- two\n  - nested\n\n- loose",
    "".join(f"- item {n}\n" for n in range(15)),
    "```python\n" + "".join(f"x = {n}\n" + "\n" * (n % 3) for n in range(9)) + "y = 0\n```",
    "1. Save this:\n\n   ```sh\n" + "   echo *a*\n\n" * 9 + "   ```\n\n   Then **run** it.\n2. Done",
    "- outer\n" + "".join(f"  - inner {n}\n" for n in range(14)),
    "> line\n>\n" * 8 + "> end",
    "| a | b |\n|---|---|\n| 1 | 2 |",
    "> quoted\n> twice",
    "---",
]


def rendered(text, size):
    """The lines, and the height of the tallest tail on the way."""
    prose, lines, tallest = StreamedMarkdown(Screen(io.StringIO(), live=False)), [], 0
    for start in range(0, len(text), size):
        prose.add(text[start : start + size])
        finished, tail = prose.advance()
        lines += finished
        tallest = max(tallest, len(tail))
    return lines + prose.end(), tallest


@settings(max_examples=15)
@given(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=3, unique=True), st.integers(7, 60))
def test_the_lines_are_the_same_wherever_the_text_is_split(blocks, size):
    text = "\n\nAnd:\n\n".join(blocks)
    uncut = StreamedMarkdown(Screen(io.StringIO(), live=False))._new_lines(text)
    assert rendered(text, size)[0] == uncut


def test_what_markdown_would_hide_is_kept():
    text = "See __init__.py, <div>, &amp; and\n[1]: a note"
    assert "\n".join(rendered(text, 5)[0]).strip() == text


@pytest.mark.parametrize(
    ("head", "piece"),
    [
        ("", "A paragraph, word.\n\n"),
        ("", "word and so on and on "),
        ("", "a word in a plain line\n"),
        ("", "> a word in a quotation\n"),
        ("", "1. a word in an item\n"),
        ("- outer\n", "  - a word that is nested\n"),
        ("```\n", "a word in a line of code\n"),
        ("```\n", "a word in one long line "),
        ("| a | b |\n|---|---|\n", "| word | in a row of a table |\n"),
    ],
)
def test_however_long_a_block_grows_the_tail_stays_short_and_nothing_is_lost(head, piece):
    lines, tallest = rendered(head + piece * 400, 1_000)
    assert "".join(lines).count("word") == 400
    assert tallest < 80
