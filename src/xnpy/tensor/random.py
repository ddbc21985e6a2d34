"""Random tensors. There is no hidden state: element i is number `offset + i` of the stream that `seed` names.

To draw afresh, change the seed or move the offset on. `offset` may be an int64 tensor of one element.
"""

from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, int64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.creation import empty
from xnpy.tensor.tensor import Tensor, flat


def _prepare(
    op: str, shape: Ints, offset: int | Tensor[S], dtype: DType | None, device: Backend[S] | str | None
) -> tuple[Tensor[S], int | S]:
    if not isinstance(offset, Tensor):
        return empty(shape, dtype=dtype, device=device), offset
    result = empty(shape, dtype=dtype, device=device or offset.device)
    arguments.beside(op, "offset", offset, result, frozenset({int64}))
    if offset.size != 1:
        raise ArgumentError(needs(op, "offset", "of one element", f"shape {offset.shape}"))
    return result, flat(offset)


def rand_uniform(
    shape: Ints,
    *,
    lo: float = 0.0,
    up: float = 1.0,
    seed: int = 0,
    offset: int | Tensor[S] = 0,
    dtype: DType | None = None,
    device: Backend[S] | str | None = None,
) -> Tensor[S]:
    """Uniform in [lo, up), with the same bits on every backend."""
    result, position = _prepare("rand_uniform", shape, offset, dtype, device)
    result.device.rand_uniform(result.storage, count=result.size, lo=lo, up=up, seed=seed, offset=position)
    return result


def randn(
    shape: Ints,
    *,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    offset: int | Tensor[S] = 0,
    dtype: DType | None = None,
    device: Backend[S] | str | None = None,
) -> Tensor[S]:
    """Normally distributed, and the same on every backend up to rounding."""
    result, position = _prepare("randn", shape, offset, dtype, device)
    result.device.randn(result.storage, count=result.size, mean=mean, std=std, seed=seed, offset=position)
    return result
