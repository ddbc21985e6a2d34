"""Rules for the random ops."""

import math

from xnpy.core.dtypes import FLOATS, int64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.rules.checks import AnyBackend, Method, Rule, separate, target
from xnpy.core.scalars import as_float, as_int, as_size
from xnpy.core.storage import Storage
from xnpy.core.uniform import uniform_range


def _stream(
    op: str, backend: AnyBackend, dst: Storage, count: int, seed: int, offset: int | Storage
) -> tuple[int, int, int | Storage]:
    count = as_size(op, "count", count)
    target(op, "dst", backend, dst, FLOATS, count)
    if isinstance(offset, Storage):
        separate(op, "offset", backend, offset, (int64,), 1, dst, count)
    else:
        offset = as_size(op, "offset", offset)
    return count, as_int(op, "seed", seed, 0, 2**64 - 1), offset


def rand_uniform(run: Method) -> Method:
    def checked(
        backend: AnyBackend, dst: Storage, /, *, count: int, lo: float, up: float, seed: int, offset: int | Storage = 0
    ) -> None:
        count, seed, offset = _stream("rand_uniform", backend, dst, count, seed, offset)
        lo, up = as_float("rand_uniform", "lo", lo), as_float("rand_uniform", "up", up)
        uniform_range(dst.dtype, lo, up)
        if count:
            run(backend, dst, count=count, lo=lo, up=up, seed=seed, offset=offset)

    return checked


def randn(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        /,
        *,
        count: int,
        mean: float,
        std: float,
        seed: int,
        offset: int | Storage = 0,
    ) -> None:
        count, seed, offset = _stream("randn", backend, dst, count, seed, offset)
        mean, std = as_float("randn", "mean", mean), as_float("randn", "std", std)
        if not math.isfinite(mean):
            raise ArgumentError(needs("randn", "mean", "finite", mean))
        if not 0 <= std < math.inf:
            raise ArgumentError(needs("randn", "std", "finite and at least 0", std))
        if count:
            run(backend, dst, count=count, mean=mean, std=std, seed=seed, offset=offset)

    return checked


RULES: dict[str, Rule] = {"rand_uniform": rand_uniform, "randn": randn}
