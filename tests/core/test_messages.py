import pytest

from xnpy.core.messages import printable, shown


@pytest.mark.parametrize("text", ["", "model.gguf", "naïve name", "x" * 500])
def test_plain_text_stays_as_it_is(text):
    assert printable(text) == shown(text) == text


@pytest.mark.parametrize("length", [1, 100, 499, 500, 501, 10_000])
@pytest.mark.parametrize("character", ["x", "\x1b", "\U000e0001"])
def test_only_shown_shortens(character, length):
    text = character * length + "\n"
    assert printable(text) == repr(text)
    assert shown(text).isprintable() and len(shown(text)) <= 503
