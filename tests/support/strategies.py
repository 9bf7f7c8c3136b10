"""Generated input for the property tests."""

from hypothesis import strategies as st

TEXT = st.text(st.characters(codec="utf-8"), max_size=12)
TOKENS = [
    *"{}[]:,-\"'#=&*!|>%\\\n\r\t \0",
    "<<: ",
    "null",
    "::",
    "\u00b2",
    "0x",
    "1e999",
    "9" * 5000,
    "\\u0000",
    "? ",
    "\u2028",
]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


@st.composite
def damaged(draw, seeds):
    text = draw(st.sampled_from(seeds))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        borrowed = text[draw(st.integers(0, len(text))) :][:30]
        piece = draw(st.sampled_from([*TOKENS, "", borrowed]) | TEXT)
        text = text[:start] + piece + text[start + draw(st.sampled_from([0, 0, 1, 3, 20])) :]
    return text
