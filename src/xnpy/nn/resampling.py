"""Resizing the axes after (batch, channels)."""

import functools
import math
from collections.abc import Sequence
from typing import Final, Literal, TypeAlias, get_args

import numpy as np

from xnpy.core.dtypes import FLOATS, Array, DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, dense
from xnpy.core.plans import per_axis
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_flag, as_float, as_int
from xnpy.core.storage import S
from xnpy.nn.filters import Filter, filtered
from xnpy.nn.pooling import share_means
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.creation import table
from xnpy.tensor.indexing import take
from xnpy.tensor.manipulation import permute_dims, reshape
from xnpy.tensor.tensor import allocate, flat, wrap

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"]

_AXES: Final = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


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


def _cubic(distance: Array, a: float) -> Array:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _interpolating(old: int, new: int, step: float, is_cubic: bool, aligns: bool, dtype: DType) -> tuple[Array, Array]:
    """PyTorch works the places out in the compute type, which moves them visibly on a long axis."""
    entries = np.arange(new, dtype=dtype.numpy)
    places = entries * step if aligns else (entries + 0.5) * step - 0.5
    places = places if is_cubic else np.maximum(places, 0)
    starts = np.floor(places).astype(np.int64) - is_cubic
    distances = np.abs(starts + np.arange(4 if is_cubic else 2)[:, None] - places)
    return starts, _cubic(distances, -0.75) if is_cubic else 1 - distances


def _antialiasing(old: int, new: int, step: float, is_cubic: bool, aligns: bool, dtype: DType) -> tuple[Array, Array]:
    """As in Pillow, the filter widens with the step, and ends at the edges."""
    width, centres = max(step, 1), (np.arange(new) + 0.5) * step
    starts = np.clip(centres - (1 + is_cubic) * width + 0.5, 0, old - 1).astype(np.int64)
    stops = np.clip(centres + (1 + is_cubic) * width + 0.5, 1, old).astype(np.int64)
    positions = starts + np.arange((stops - starts).max())[:, None]
    distances = np.abs(positions + 0.5 - centres) / width
    weights = (_cubic(distances, -0.5) if is_cubic else np.maximum(1 - distances, 0)) * (positions < stops)
    totals = weights.sum(axis=0)
    return starts, weights / np.where(totals, totals, 1)


def _nearest_positions(old: int, new: int, step: float, is_exact: bool) -> Array:
    places = (np.arange(new, dtype=np.float32) + 0.5 * is_exact) * step
    return np.asarray(np.minimum(places.astype(np.int64), old - 1))


@functools.lru_cache(maxsize=CACHE_SIZE)
def _is_plain_upsampling(old: int, new: int, step: float, is_exact: bool) -> bool:
    return np.array_equal(_nearest_positions(old, new, step, is_exact), np.arange(new) * old // new)


def _nearest(x: Tensor[S], axes: list[tuple[int, int, float]], is_exact: bool) -> Tensor[S]:
    if len(axes) < 3 and all(_is_plain_upsampling(*each, is_exact) for each in axes):
        return upsample_nearest(x, tuple([new for _, new, _ in axes]))
    for axis, each in reversed(list(enumerate(axes, 2))):
        x = take(x, table(_nearest_positions(*each, is_exact), x.device), axis=axis)
    return x


def _scaled(extents: Sequence[int], scale_factor: float | Sequence[float]) -> tuple[list[int], list[float]]:
    given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(extents)
    factors = [as_float("interpolate", "scale_factor", each) for each in given]
    if len(factors) != len(extents) or not all(1 <= n * each < 2**62 for n, each in zip(extents, factors, strict=True)):
        needed = f"a number or {len(extents)} of them, which leave at least one entry of {extents}"
        raise ArgumentError(needs("interpolate", "scale_factor", needed, scale_factor))
    return [math.floor(n * each) for n, each in zip(extents, factors, strict=True)], [1 / each for each in factors]


def interpolate(
    x: Tensor[S],
    /,
    size: Ints | None = None,
    *,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor[S]:
    """Resize up to three axes after (batch, channels) to `size`, or by `scale_factor`, as PyTorch does.

    With `align_corners`, the centres of the outermost entries stay in place, and otherwise their edges. `antialias`
    averages over all the entries that a smaller result's entry covers.
    """
    op = "interpolate"
    one_of(op, "mode", mode, get_args(Mode))
    arguments.tensor(op, "x", x, None if mode.startswith("nearest") else FLOATS)
    extents, ranks = x.layout.shape[2:], (_AXES[mode],) if mode in _AXES else (1, 2, 3)
    if len(extents) not in ranks or 0 in extents:
        needed = f"(batch, channels) and {' or '.join(map(str, ranks))} more axes that are not empty, for {mode}"
        raise ArgumentError(needs(op, "x", needed, f"shape {x.shape}"))
    if mode not in _AXES and (align_corners is not None or antialias):
        raise ArgumentError(needs(op, "mode", "a linear or cubic one for align_corners or antialias", mode))
    if (size is None) == (scale_factor is None):
        raise ArgumentError(needs(op, "one of size and scale_factor", "given", "neither" if size is None else "both"))
    if scale_factor is None:
        sizes, steps = list(per_axis(op, "size", size or 0, len(extents), 1)), list[float]()
    else:
        sizes, steps = _scaled(extents, scale_factor)
    aligns = align_corners is not None and as_flag(op, "align_corners", align_corners)
    if aligns:
        steps = [(old - 1) / (new - 1) if new > 1 else 0.0 for old, new in zip(extents, sizes, strict=True)]
    elif recompute_scale_factor or not steps:
        steps = [old / new for old, new in zip(extents, sizes, strict=True)]
    axes = list(zip(extents, sizes, steps, strict=True))
    if mode.startswith("nearest"):
        return _nearest(x, axes, mode == "nearest-exact")
    if mode == "area":
        return filtered(x, [Filter(share_means, old, new) if old != new else None for old, new, _ in axes])
    make, options = (
        _antialiasing if as_flag(op, "antialias", antialias) else _interpolating,
        (mode == "bicubic", aligns, x.dtype.compute),
    )
    stays = [old == new and (step == 1 or mode != "bicubic" or antialias) for old, new, step in axes]
    return filtered(
        x, [None if stays[i] else Filter(make, old, new, (step, *options)) for i, (old, new, step) in enumerate(axes)]
    )


def pixel_shuffle(x: Tensor[S], /, upscale_factor: int) -> Tensor[S]:
    """(..., channels * r * r, height, width) as (..., channels, height * r, width * r), for r = `upscale_factor`."""
    op = "pixel_shuffle"
    arguments.tensor(op, "x", x)
    arguments.least_rank(op, "x", x, 3)
    (*batch, channels, height, width), r = x.shape, as_int(op, "upscale_factor", upscale_factor, 1)
    if channels % (r * r):
        raise ArgumentError(needs(op, "the channels", f"a multiple of {r * r}", channels))
    blocks = reshape(x, (math.prod(batch), channels // (r * r), r, r, height, width))
    shape = (*batch, channels // (r * r), height * r, width * r)
    return wrap(permute_dims(blocks, (0, 1, 4, 2, 5, 3)).copy().storage, dense(shape))
