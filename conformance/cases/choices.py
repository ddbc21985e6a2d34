"""Settings for a family of cases: enough that every two values of two options meet, and the same in every release.

Plugins name cases by id, and an id holds its setting. The search for a short list of settings gives another list as
soon as any option gains a value. So the values that a call of `pairs` starts with never change, and later ones are
given as `Grown`: they get settings of their own, which do not depend on what else has been added.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from xnpy.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, int32, int64, uint8, uint32

Setting: TypeAlias = dict[str, Any]

MODEL_DTYPES: Final = (float32, bfloat16, float16)
"""The dtypes that models run in. Cases take them by position, so the order must not change."""

_FIRST_DTYPES: Final = (bool_, uint8, int32, uint32, int64, float16, bfloat16, float32, float64)
_MOST_CANDIDATES: Final = 2000
_LARGE_PRIME: Final = 2_654_435_761


def main_dtype(op: str) -> DType:
    """The dtype for those cases of an op that are made in only one dtype."""
    return bool_ if op == "nonzero" else float32


class Grown(NamedTuple):
    """The values that an option started with, and all that it has now.

    A whole new option has no first values. The older settings then leave it out, which keeps it out of their ids.
    """

    first: Sequence[Any]
    now: Sequence[Any]


def dtypes_among(dtypes: Collection[DType]) -> Grown:
    """The values of an option that takes any of `dtypes`, a set that may grow."""
    return Grown([each for each in _FIRST_DTYPES if each in dtypes], [each for each in DType if each in dtypes])


def pairs(**choices: Sequence[Any] | Grown) -> Iterator[Setting]:
    """A few settings of the options, among which every two values of two options occur together."""
    return itertools.chain(first_pairs(**choices), later_pairs(**choices))


def first_pairs(**choices: Sequence[Any] | Grown) -> Iterator[Setting]:
    """The settings of `pairs` that hold only first values."""
    first = _first_values(choices)
    for row in _covering_rows(tuple(len(values) for values in first.values())):
        yield {name: values[i] for i, (name, values) in zip(row, first.items(), strict=True)}


def later_pairs(**choices: Sequence[Any] | Grown) -> Iterator[Setting]:
    """The settings of `pairs` in which a later value meets each value, first or later, of the other options."""
    first = _first_values(choices)

    def completed(chosen: Setting, turn: int) -> Setting:
        # Each option starts at a place of its own, or the same first values would always meet.
        others = {name: values[(turn + stable_hash(chosen, name)) % len(values)] for name, values in first.items()}
        return {name: (others | chosen)[name] for name in choices if name in others or name in chosen}

    grown = {name: values for name, values in choices.items() if isinstance(values, Grown)}
    later = [(name, value) for name, values in grown.items() for value in values.now if value not in values.first]
    for name, value in later:
        for turn in range(max((len(values) for other, values in first.items() if other != name), default=1)):
            yield completed({name: value}, turn)
    for one, other in itertools.combinations(later, 2):
        if one[0] != other[0]:
            yield completed(dict((one, other)), 0)


def fours(**choices: Sequence[Any]) -> Iterator[Setting]:
    """Settings among which every four values of four options occur together. The values must never change."""
    for row in _rows_with_every_four(tuple(map(len, choices.values()))):
        yield {name: values[i] for i, (name, values) in zip(row, choices.items(), strict=True)}


def stable_hash(*values: object) -> int:
    """A number for plain values that is the same in every process, as `hash` is not."""
    return zlib.crc32(repr(values).encode())


def _first_values(choices: dict[str, Sequence[Any] | Grown]) -> dict[str, Sequence[Any]]:
    first = {name: values.first if isinstance(values, Grown) else values for name, values in choices.items()}
    return {name: values for name, values in first.items() if values}


@functools.cache
def _covering_rows(sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Rows of indices that hold every pair, found greedily. Any change to this search renames cases."""
    if len(sizes) < 2:
        return list(itertools.product(*map(range, sizes)))
    rows: list[tuple[int, ...]] = []
    missing = {
        ((first, i), (second, j))
        for first, second in itertools.combinations(range(len(sizes)), 2)
        for i, j in itertools.product(range(sizes[first]), range(sizes[second]))
    }
    while missing:
        picked = dict(min(missing))
        for option, size in enumerate(sizes):
            if option not in picked:
                candidates = [(len(rows) + i) % size for i in range(size)]
                gains = [
                    sum(tuple(sorted([(option, i), other])) in missing for other in picked.items()) for i in candidates
                ]
                picked[option] = candidates[gains.index(max(gains))]
        missing -= set(itertools.combinations(sorted(picked.items()), 2))
        rows.append(tuple(picked[option] for option in range(len(sizes))))
    return rows


@functools.cache
def _rows_with_every_four(sizes: tuple[int, ...]) -> list[list[int]]:
    """Takes the row that holds the most missing fours until none is missing. Any change to this renames cases."""
    # A sample of all rows holds every four many times over, and is far quicker to search.
    total = math.prod(sizes)
    rows = np.transpose(np.unravel_index(np.arange(min(total, _MOST_CANDIDATES)) * _LARGE_PRIME % total, sizes))
    groups = list(itertools.combinations(range(len(sizes)), 4))
    # For each four options, each row's values of those as one number.
    held = (rows[:, groups] @ max(sizes) ** np.arange(4)).T.astype(np.int16)
    gains, is_missing, chosen = np.full(len(rows), len(groups)), np.ones((len(groups), max(sizes) ** 4), bool), []
    while gains.any():
        chosen.append(best := gains.argmax())
        found = np.flatnonzero(is_missing[range(len(groups)), held[:, best]])
        gains -= (held[found] == held[found, best, None]).sum(axis=0)
        is_missing[found, held[found, best]] = False
    return [rows[each].tolist() for each in chosen]
