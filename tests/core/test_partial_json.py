import copy
import json

from hypothesis import given, settings
from hypothesis import strategies as st
from support.strategies import json_values, pieces_of

from midstream._parsing.json_values import JsonEnd
from midstream._parsing.partial_json import PartialJson

STRINGS = st.text(st.sampled_from('a"\\\n/{]é😀\x00u') | st.characters(codec="utf-8"), max_size=8)


def extends(before, after):
    if isinstance(before, str):
        return isinstance(after, str) and after.startswith(before)
    if isinstance(before, dict):
        return list(after)[: len(before)] == list(before) and extends([*before.values()], [*after.values()])
    if isinstance(before, list) and before:
        last = len(before) - 1
        return after[:last] == before[:last] and extends(before[last], after[last])
    return before == [] or before == after


@settings(max_examples=300)
@given(json_values(STRINGS), st.booleans(), st.sampled_from([None, 1]), st.data())
def test_partials_only_grow_and_end_as_the_value(value, ascii_only, indent, data):
    text = json.dumps([value], ensure_ascii=ascii_only, indent=indent)
    parser, end, partials = PartialJson(), JsonEnd(), []
    pieces = data.draw(pieces_of(text))
    for piece in pieces:
        parser.feed(piece)
        partials.append((parser.partial(), copy.deepcopy(parser.partial())))
    assert partials[-1][0] == json.loads(text)
    for (partial, when_given), (following, _) in zip(partials, [*partials[1:], partials[-1]], strict=True):
        assert partial == when_given
        assert extends(partial, following)
    assert [end.feed(piece) for piece in pieces] == [None] * (len(pieces) - 1) + [len(pieces[-1])]


def test_half_a_key_number_or_escape_is_not_shown():
    parser, seen = PartialJson(), []
    for piece in ['{"na', 'me": "a\\ud83d', '\\ude00", "n": 1', "2", ", "]:
        parser.feed(piece)
        seen.append(parser.partial())
    assert seen == [{}, {"name": "a"}, {"name": "a😀"}, {"name": "a😀"}, {"name": "a😀", "n": 12}]


@given(st.text('{}[]":,1a\\ ', max_size=20))
def test_text_that_is_not_json_gives_only_plain_values(text):
    parser = PartialJson()
    for character in text:
        parser.feed(character)
        assert json.loads(json.dumps(parser.partial())) == parser.partial()
