"""The ops that find positions."""

from collections.abc import Iterator

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.core.dtypes import COMPUTABLE, DType, bool_, float32, int64


def nonzero(count: int, found: int, share: float, shift: int = 0) -> Call:
    """About that share of the mask is true."""
    mask = data.Data(f"{share} true", lambda random, _, count: (random.random(count) < share).astype(np.int64))
    buffers = out(int64, found, shift), Buffer(bool_, count, mask, shift)
    return call("nonzero", bool_, label(count=count, found=found, share=share), *buffers, count=count, found=found)


def search_sorted(dtype: DType, name: str, dim: int, count: int, values: data.Data, right: bool) -> Call:
    table = data.Data(f"{values.label}, sorted", lambda *given: np.sort(values.draw(*given)))
    buffers = out(int64, count), Buffer(dtype, dim, table, dim % 2), Buffer(dtype, count, values, count % 2)
    options = {"dim": dim, "count": count, "right": right}
    return call("search_sorted", dtype, label(name, **options), *buffers, **options)


def cases() -> Iterator[Case]:
    yield nonzero(0, 3, 0.5)
    # A backend may count the parts of a long mask first.
    for turn, count in enumerate((1, 63, 64, 1000, 16_384, 16_385, 65_537, 300_001)):
        for share, found in ((0.0, 2), (0.02, count // 25), (0.5, count // 3), (0.5, count), (1.0, count)):
            yield nonzero(count, found, share, shift=turn % 2)
    yield nonzero(5_000_000, 6000, 0.001)
    for dtype in ordered(COMPUTABLE):
        top = 2**dtype.precision - 1
        contents = {"edges": data.MIXED, "ties": data.integers(-2, 2), "neighbours": data.integers(top - 40, top)}
        for right in (False, True):
            for name, values in contents.items():
                yield search_sorted(dtype, name, 301, 500, values, right)
    for right in (False, True):
        for dim, count in ((0, 5), (5, 0), (1, 33), (2, 33), (3, 16), (64, 1), (65, 70_001), (70_001, 1000)):
            yield search_sorted(float32, "typical", dim, count, data.TYPICAL, right)
