"""The random ops."""

import math

from xnpy.core.dtypes import FLOATS, int64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import separate, target
from xnpy.core.scalars import as_int
from xnpy.core.storage import AnyBackend, Storage
from xnpy.core.uniform import uniform_range


def _draw(
    op: str, backend: AnyBackend, dst: Storage, count: int, seed: int, offset: int | Storage
) -> tuple[int] | None:
    target(op, "dst", backend, dst, FLOATS, count)
    if isinstance(offset, Storage):
        separate(op, "offset", backend, offset, (int64,), 1, dst, count)
    seed = as_int(op, "seed", seed, 0, 2**64 - 1)
    return (seed,) if count else None


def _rand_uniform(
    op: str, backend: AnyBackend, dst: Storage, count: int, lo: float, up: float, seed: int, offset: int | Storage
) -> tuple[int] | None:
    converted = _draw(op, backend, dst, count, seed, offset)
    uniform_range(dst.dtype, lo, up)
    return converted


def _randn(
    op: str, backend: AnyBackend, dst: Storage, count: int, mean: float, std: float, seed: int, offset: int | Storage
) -> tuple[int] | None:
    converted = _draw(op, backend, dst, count, seed, offset)
    if not math.isfinite(mean):
        raise ArgumentError(needs(op, "mean", "finite", mean))
    if not 0 <= std < math.inf:
        raise ArgumentError(needs(op, "std", "finite and at least 0", std))
    return converted


def _layouts(count: int) -> list[Layout]:
    return [dense((count,)), dense((1,))]


OPS = (
    Op("rand_uniform", _rand_uniform, _layouts, converts=("seed",), runs_on_host=True),
    Op("randn", _randn, _layouts, converts=("seed",), runs_on_host=True),
)
