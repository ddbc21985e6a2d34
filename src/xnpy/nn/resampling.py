"""Pooling, upsampling and padding."""

from collections.abc import Callable, Sequence
from typing import Literal

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import dense
from xnpy.core.plans import Pool, per_axis
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_element
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.manipulation import narrow
from xnpy.tensor.tensor import allocate, flat


def _pool(op: str, x: Tensor[S], kernel_size: Ints, stride: Ints | None, padding: Ints) -> Tensor[S]:
    arguments.tensor(op, "x", x, FLOATS)
    if x.ndim == 3:
        return _pool(op, x[None], kernel_size, stride, padding)[0]
    plan = Pool(x.shape, kernel_size, stride=stride, padding=padding)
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


def pad(
    x: Tensor[S],
    /,
    pad: Sequence[int],
    *,
    mode: Literal["constant", "replicate", "reflect"] = "constant",
    value: float = 0,
) -> Tensor[S]:
    """Pad by (before, after) for the last axis, then the one before it, and so on. A negative amount cuts.

    "constant" pads with `value`, "replicate" with the outermost entry, and "reflect" mirrors about it.
    """
    arguments.tensor("pad", "x", x)
    one_of("pad", "mode", mode, ("constant", "replicate", "reflect"))
    value, amounts = as_element("pad", "value", value, x.dtype), arguments.ints("pad", "pad", pad)
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ArgumentError(needs("pad", "pad", f"a pair for each of up to {x.ndim} axes", pad))
    result = x
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), amounts[0::2], amounts[1::2], strict=False):
        if before or after:
            result = _pad_axis(result, axis, before, after, mode, value)
    return x.copy() if result is x else result


def _pad_axis(x: Tensor[S], axis: int, before: int, after: int, mode: str, value: float) -> Tensor[S]:
    extent, most = x.shape[axis], max(before, after)
    kept = extent + min(before, 0) + min(after, 0)
    if kept < 0 or (most > 0 and mode != "constant" and extent <= (most if mode == "reflect" else 0)):
        raise ArgumentError(needs("pad", f"axis {axis}", f"long enough for {mode} padding by {before, after}", extent))
    result = allocate(x.device, x.dtype, dense((*x.shape[:axis], extent + before + after, *x.shape[axis + 1 :])))
    narrow(result, axis, max(before, 0), kept)[...] = narrow(x, axis, max(-before, 0), kept)
    for start, count, edge, mirrored in (
        (0, before, 0, before),
        (max(before, 0) + kept, after, extent - 1, extent - 2),
    ):
        if count > 0:
            side = narrow(result, axis, start, count)
            if mode == "constant":
                side[...] = value
            else:
                side[...] = narrow(x, axis, mirrored, count, -1) if mode == "reflect" else narrow(x, axis, edge, 1)
    return result
