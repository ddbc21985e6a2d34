"""Pooling and upsampling."""

import functools
from collections.abc import Callable

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, dense
from xnpy.core.plans import Pool, per_axis
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.tensor import allocate, flat

_pool_plan = functools.lru_cache(maxsize=CACHE_SIZE)(Pool)


def _pool(op: str, x: Tensor[S], kernel_size: Ints, stride: Ints | None, padding: Ints) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS)
    if x.ndim == 3:
        return _pool(op, x[None], kernel_size, stride, padding)[0]
    window = per_axis("pool2d", "window", kernel_size, 2, 1)
    steps = window if stride is None else per_axis("pool2d", "stride", stride, 2, 1)
    plan = _pool_plan(x.shape, window, stride=steps, padding=per_axis("pool2d", "padding", padding, 2, 0))
    result = allocate(x.device, x.dtype, plan.dst)
    method: Callable[..., None] = getattr(x.device, op)
    method(result.storage, flat(x), plan=plan)
    return result


def max_pool2d(x: Tensor[S], /, kernel_size: Ints, *, stride: Ints | None = None, padding: Ints = 0) -> Tensor[S]:
    """The max of each window of (batch, channels, height, width). The stride is the window by default."""
    return _pool("max_pool2d", x, kernel_size, stride, padding)


def avg_pool2d(x: Tensor[S], /, kernel_size: Ints, *, stride: Ints | None = None, padding: Ints = 0) -> Tensor[S]:
    """The mean of each window of (batch, channels, height, width), in which padding counts."""
    return _pool("avg_pool2d", x, kernel_size, stride, padding)


def upsample_nearest(x: Tensor[S], /, size: Ints) -> Tensor[S]:
    """Resize the one or two axes after (batch, channels). Output i copies input i * old // new."""
    op = "upsample_nearest"
    arguments.tensor(op, "x", x)
    if x.ndim not in (3, 4):
        raise ArgumentError(
            needs(op, "x", "of shape (batch, channels, width) or (batch, channels, height, width)", x.shape)
        )
    (batch, channels, *old), new = x.shape, per_axis(op, "size", size, x.ndim - 2, 0)
    result, planes = allocate(x.device, x.dtype, dense((batch, channels, *new))), batch * channels
    if x.ndim == 3:
        x.device.upsample_nearest1d(result.storage, flat(x), rows=planes, width=old[0], dst_width=new[0])
    else:
        x.device.upsample_nearest2d(
            result.storage, flat(x), planes=planes, height=old[0], width=old[1], dst_height=new[0], dst_width=new[1]
        )
    return result
