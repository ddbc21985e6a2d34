"""Random tensors, and the seeds of the draws that are given none."""

from __future__ import annotations

from xnpy.core import entropy, hooks
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, int64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.graph.current import current_tracer
from xnpy.core.op import Op
from xnpy.core.scalars import as_size
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.creation import empty
from xnpy.tensor.tensor import Tensor, flat


def without_a_seed(op: str, device: Backend[S], offset: int | S, count: int) -> tuple[int, int | S]:
    """A fresh seed, and the offset to use with it.

    A recording freezes its seed. So there the offset becomes a storage of `count` integers, which each replay renews.
    """
    if current_tracer():
        offset = device.alloc_uninit(int64, count=count)
        hooks.perform(Op(f"the entropy of {op}"), entropy.write_fresh_offset, device, offset)
    return entropy.fresh_integer(), offset


def _prepare(
    op: str,
    shape: Ints,
    seed: int | None,
    offset: int | Tensor[S],
    dtype: DType | None,
    device: Backend[S] | str | None,
) -> tuple[Tensor[S], int, int | S]:
    """The result, and the seed and offset that the backend gets."""
    position: int | S
    if isinstance(offset, Tensor):
        result = empty(shape, dtype=dtype, device=device or offset.device)
        arguments.beside(op, "offset", offset, result, frozenset({int64}))
        if offset.size != 1:
            raise ArgumentError(needs(op, "offset", "of one element", f"shape {offset.shape}"))
        position = flat(offset)
    else:
        result, position = empty(shape, dtype=dtype, device=device), as_size(op, "offset", offset)
    if seed is not None:
        return result, seed, position
    return result, *without_a_seed(op, result.device, position, 1)


def rand_uniform(
    shape: Ints,
    *,
    lo: float = 0.0,
    up: float = 1.0,
    seed: int | None = None,
    offset: int | Tensor[S] = 0,
    dtype: DType | None = None,
    device: Backend[S] | str | None = None,
) -> Tensor[S]:
    """Random floats, uniform from `lo` up to but without `up`, by default float32 on `"cpu"`.

    Without a `seed`, each call draws afresh. With one, element `i` is number `offset + i` of that seed's stream, with
    the same bits on every backend. `offset` may be an int64 tensor of one element, so that a replay can move on through
    the stream. Its device is then the default.
    """
    result, seed, position = _prepare("rand_uniform", shape, seed, offset, dtype, device)
    result.device.rand_uniform(result.storage, count=result.size, lo=lo, up=up, seed=seed, offset=position)
    return result


def randn(
    shape: Ints,
    *,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int | None = None,
    offset: int | Tensor[S] = 0,
    dtype: DType | None = None,
    device: Backend[S] | str | None = None,
) -> Tensor[S]:
    """Random floats from the normal distribution with this `mean` and `std`, by default float32 on `"cpu"`.

    Without a `seed`, each call draws afresh. With one, element `i` is number `offset + i` of that seed's stream, the
    same on every backend up to rounding. `offset` may be an int64 tensor of one element, so that a replay can move on
    through the stream. Its device is then the default.
    """
    result, seed, position = _prepare("randn", shape, seed, offset, dtype, device)
    result.device.randn(result.storage, count=result.size, mean=mean, std=std, seed=seed, offset=position)
    return result
