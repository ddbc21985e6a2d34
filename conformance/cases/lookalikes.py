"""Two calls in a row that look like a pair which a backend could cancel or shorten, but for one detail."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Final

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Within, call, out, story
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.fused import add_rms_norm, rope_and_cache
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.reductions import along_axis
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, bfloat16, float32
from xnpy.core.plans import Pool

_ROWS, _COLS = 4, 6
_COUNT: Final = _ROWS * _COLS
_RESULT: Final = {1: 0}
"""The second call's argument 1 is the first call's argument 0, its result."""


def _lookalike(backend: Backend[Any], case: Call, random: Random, first: Call, shared: Mapping[int, int]) -> None:
    """The call follows another at once, and shares some buffers with it."""
    earlier, later = (Operands(backend, each, draw(each, random), is_bare=True) for each in (first, case))
    starts = {placed: placed.known.copy() for placed in earlier.placed.values()}
    earlier.check(f"{first.op} alone")
    for placed, start in starts.items():
        backend.upload(placed.whole, start)
    later.placed |= {own: earlier.placed[theirs] for own, theirs in shared.items()}
    earlier.call()
    later.check(f"after {first.describe()}")


def _pairs(dtype: DType) -> Iterator[tuple[Call, Call, Mapping[int, int]]]:
    """The first call, the second, and which argument of the first each shared argument of the second is."""
    x, dst, rows, columns = Buffer(dtype, _COUNT), out(dtype, _COUNT), (_ROWS, _COLS, 1), (1, _ROWS, _COLS)
    masked = call("apply_causality_mask", dtype, "", x, batch=1, queries=_ROWS, keys=_COLS, offset=2)
    yield masked, row_op("softmax", dtype, "an-offset", _ROWS, _COLS, data.TYPICAL), _RESULT
    turned = call("transpose", dtype, "a-reshape", dst, x, shape=(_ROWS, _COLS), first_axis=0, second_axis=1)
    yield turned, turned, _RESULT
    largest = along_axis("reduce", dtype, "", rows, data.TYPICAL, kind="max")
    yield largest, along_axis("arg_reduce", dtype, "the-largest", rows, data.TYPICAL, kind="min"), {1: 1}
    in_order = along_axis("sort", dtype, "", rows, data.TYPICAL)
    yield in_order, along_axis("reduce", dtype, "sorted-rows", columns, data.TYPICAL, kind="max"), _RESULT
    added = add_rms_norm(dtype, (_ROWS, _COLS), "apart", (0, 0, 0))
    yield added, row_op("rms_norm", dtype, "another-eps", _ROWS, _COLS, data.TYPICAL, eps=0.5), {1: 1}
    raised = call("unary", dtype, "", x, Within(0), kind="exp", count=_COUNT)
    yield raised, call("unary", dtype, "exp-in-place", dst, x, kind="log", count=_COUNT), _RESULT
    pool, sizes = Pool((1, 1, 2 * _ROWS, 2 * _COLS), 3, stride=2, padding=1), {"height": _ROWS, "width": _COLS}
    sizes |= {"planes": 1, "dst_height": 2 * _ROWS, "dst_width": 2 * _COLS}
    doubled = call("upsample_nearest2d", dtype, "", out(dtype, pool.src.size), x, **sizes)
    for op in ("avg_pool2d", "max_pool2d"):
        yield doubled, call(op, dtype, "upsampling", dst, Buffer(dtype, pool.src.size), plan=pool), _RESULT
    for op, spread in (("rand_uniform", {"lo": 0.0, "up": 1.0}), ("randn", {"mean": 0.0, "std": 1.0})):
        streams = [{"count": _COUNT, "seed": turn, "offset": turn * _COUNT} for turn in (0, 1)]
        first, second = (call(op, dtype, "another-seed", dst, **spread, **each) for each in streams)
        yield first, second, {}
    # A ring of keys is full, and the newest takes the place of the first.
    stored = rope_and_cache(dtype, "", (1, 2, 1, 1, 16, 16), 0, "dense", False, "shared")
    cache = Buffer(dtype, 6 * 16)
    stored = dataclasses.replace(stored, arguments=(stored.arguments[0], cache, cache, *stored.arguments[3:]))
    yield stored, attend(dtype, (1, 2, 1, 1, 6, 16, 16)), {1: 0, 2: 1, 3: 2}


def cases() -> Iterator[Case]:
    for dtype in (float32, bfloat16):
        yield from (story(_lookalike, second, first, shared) for first, second, shared in _pairs(dtype))
