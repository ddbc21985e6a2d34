"""Putting text from outside, such as a file's, into a message, where it must not steer a terminal or fill a log."""

import heapq
import itertools
import reprlib
from collections.abc import Collection, Iterable
from typing import Final

from xnpy.core.errors import MissingWeightError, needs

_LONGEST_TEXT: Final = 500
_MOST_LISTED: Final = 5
_MOST_COMPARED: Final = 200

_brief: Final = reprlib.Repr()
_brief.maxstring, _brief.maxlevel, _brief.maxtuple = 200, 1, 8


def quoted(value: object) -> str:
    """`repr`, shortened where the value is long."""
    text = _brief.repr(value)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def printable(text: str) -> str:
    """The whole text, quoted if it has a control character."""
    return text if text.isprintable() else repr(text)


def shown(value: object) -> str:
    """A path or a message as `printable` gives it, but shortened if it is long."""
    text = str(value)
    safe = printable(text[: _LONGEST_TEXT + 1])
    return safe if len(safe) <= _LONGEST_TEXT else quoted(text)


def listed(names: Iterable[str]) -> str:
    """The first few names."""
    first = [shown(name) for name in itertools.islice(names, _MOST_LISTED + 1)]
    return ", ".join(first[:_MOST_LISTED]) + (" and more" if len(first) > _MOST_LISTED else "")


def missing_weight(op: str, name: object, names: Collection[str]) -> MissingWeightError:
    """The error for a missing name. It suggests one that differs only by a prefix, or else the most alike."""
    import difflib

    wanted, known = str(name), [each for each in names if isinstance(each, str) and len(each) <= _LONGEST_TEXT]
    near = [each for each in known if each.endswith(f".{wanted}") or wanted.endswith(f".{each}")]
    # The full comparison is slow, and a checkpoint may have 100,000 names.
    matcher = difflib.SequenceMatcher(b=wanted[:_LONGEST_TEXT])

    def shared_letters(each: str) -> float:
        matcher.set_seq1(each)
        return matcher.quick_ratio()

    likely = near or heapq.nlargest(_MOST_COMPARED, known, key=shared_letters)
    best = difflib.get_close_matches(wanted[:_LONGEST_TEXT], likely, n=1, cutoff=0 if near else 0.6)
    hint = f"; did you mean {shown(best[0])}?" if best else ""
    return MissingWeightError(needs(op, "weights", f"a mapping with {shown(name)}", f"one without{hint}"))
