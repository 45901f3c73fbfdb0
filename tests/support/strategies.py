"""Hypothesis strategies that several tests share."""

from hypothesis import strategies as st


def json_values(text=st.text(max_size=12)):  # noqa: B008
    scalars = (
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
    )
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
        max_leaves=12,
    )


@st.composite
def pieces_of(draw, text):
    """`text`, split anywhere: at a few places, or into single characters."""
    if draw(st.booleans()):
        return list(text)
    cuts = [0, *sorted(draw(st.sets(st.integers(0, len(text)), max_size=8))), len(text)]
    return [text[start:end] for start, end in zip(cuts, cuts[1:], strict=False) if start < end]  # noqa: RUF007
