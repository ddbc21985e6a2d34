"""Putting a file's text into an error message, where it must not steer a terminal or fill a log."""

import itertools
import reprlib
from collections.abc import Iterable
from typing import Final

_LONGEST_TEXT: Final = 500
_MOST_LISTED: Final = 5

_brief: Final = reprlib.Repr()
_brief.maxstring, _brief.maxlevel, _brief.maxtuple = 200, 1, 8


def quoted(value: object) -> str:
    """`repr`, shortened where the value is long."""
    text = _brief.repr(value)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def shown(value: object) -> str:
    """A path or a message as it is, unless it needs quoting."""
    text = str(value)
    return text if len(text) <= _LONGEST_TEXT and text.isprintable() else quoted(text)


def listed(names: Iterable[str]) -> str:
    """The first few names."""
    first = [shown(name) for name in itertools.islice(names, _MOST_LISTED + 1)]
    return ", ".join(first[:_MOST_LISTED]) + (" and more" if len(first) > _MOST_LISTED else "")
