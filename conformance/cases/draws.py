"""Sizes and layouts that are drawn at random for small calls, to reach the corners that nobody thought to list.

An id holds only the number of its draw. So nothing here may change, nor may the values that a family draws from.
"""

import random
from typing import TypeVar

from xnpy.conformance.cases.choices import stable_hash
from xnpy.core.layout import Layout, Shape

T = TypeVar("T")


class Draws:
    """Random choices that depend only on `name`, and so are the same in every process and release."""

    def __init__(self, *name: object) -> None:
        # Of its methods, only `random` is promised to give the same numbers in later versions of Python.
        self._next = random.Random(stable_hash(*name)).random

    def one_of(self, *values: T) -> T:
        return values[int(self._next() * len(values))]

    def one_in(self, count: int) -> bool:
        return self._next() * count < 1

    def layout(self, shape: Shape, *, may_repeat: bool = False) -> Layout:
        """Often dense. Otherwise the axes lie in any order, and each may run backwards or have a gap after it."""
        if self.one_in(3):
            return Layout(shape)
        innermost_first = list(range(len(shape)))[::-1]
        if self.one_in(2):
            innermost_first.sort(key=lambda _: self._next())
        strides, step, offset = [0] * len(shape), self.one_of(1, 1, 1, 2), self.one_of(0, 3)
        for axis in innermost_first:
            if not (may_repeat and self.one_in(7)):
                is_flipped = self.one_in(7)
                strides[axis] = -step if is_flipped else step
                offset += is_flipped * step * (shape[axis] - 1)
                step = step * shape[axis] + self.one_of(0, 0, 0, 1)
        return Layout(shape, strides, offset)
