"""Resizing the axes after (batch, channels)."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, TypeAlias, get_args

import numpy as np

from xnpy.core.dtypes import FLOATS, Array, DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Shape, dense
from xnpy.core.plans import per_axis
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_flag, as_float, as_int
from xnpy.core.storage import S
from xnpy.nn.filters import Filter, filtered
from xnpy.nn.pooling import share_means
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.indexing import take
from xnpy.tensor.kept_tables import kept_tables
from xnpy.tensor.manipulation import permute_dims, reshape
from xnpy.tensor.tensor import allocate, flat, wrap

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"]

_MODES: Final = get_args(Mode)
_AXES: Final = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def upsample_nearest(x: Tensor[S], /, size: Ints) -> Tensor[S]:
    """Resize the one or two axes after `(batch, channels)` to `size`, which is one number or one for each.

    Along an axis, entry `i` of the result is entry `i * old

    new` of `x`.
    """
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


def _interpolating(old: int, new: int, dtype: DType, step: float, is_cubic: bool, aligns: bool) -> tuple[Array, Array]:
    """A linear or cubic filter. As in PyTorch, places are rounded to the compute type, which shows on a long axis."""
    entries = np.arange(new, dtype=dtype.numpy)
    places = entries * step if aligns else (entries + 0.5) * step - 0.5
    places = places if is_cubic else np.maximum(places, 0)
    starts = np.floor(places).astype(np.int64) - is_cubic
    distances = np.abs(starts + np.arange(4 if is_cubic else 2)[:, None] - places)
    return starts, _cubic(distances, -0.75) if is_cubic else 1 - distances


def _antialiasing(old: int, new: int, dtype: DType, step: float, is_cubic: bool, aligns: bool) -> tuple[Array, Array]:
    """As in Pillow, the filter widens with the step, and ends at the edges."""
    width, centres = max(step, 1), (np.arange(new) + 0.5) * step
    starts = np.clip(centres - (1 + is_cubic) * width + 0.5, 0, old - 1).astype(np.int64)
    stops = np.clip(centres + (1 + is_cubic) * width + 0.5, 1, old).astype(np.int64)
    positions = starts + np.arange((stops - starts).max())[:, None]
    distances = np.abs(positions + 0.5 - centres) / width
    weights = (_cubic(distances, -0.5) if is_cubic else np.maximum(1 - distances, 0)) * (positions < stops)
    totals = weights.sum(axis=0)
    return starts, weights / np.where(totals, totals, 1)


def _nearest_positions(old: int, new: int, step: float, is_exact: bool) -> tuple[Array]:
    places = (np.arange(new, dtype=np.float32) + 0.5 * is_exact) * step
    return (np.minimum(places.astype(np.int64), old - 1),)


def _nearest(x: Tensor[S], axes: Sequence[tuple[int, int, float]], is_exact: bool) -> Tensor[S]:
    for axis, each in reversed(list(enumerate(axes, 2))):
        x = take(x, *kept_tables(x.device, _nearest_positions, *each, is_exact), axis=axis)
    return x


def _axes(
    extents: Shape, sizes: Shape | None, factors: tuple[float, ...], aligns: bool, recomputes: bool
) -> list[tuple[int, int, float]]:
    """For each axis: its old length, its new one, and how far apart the new entries lie among the old."""
    if sizes is None:
        scaled = [old * factor for old, factor in zip(extents, factors, strict=False)]
        if len(factors) != len(extents) or not all(1 <= each < 2**62 for each in scaled):
            needed = f"a number or {len(extents)} of them, which leave at least one entry of {extents}"
            raise ArgumentError(needs("interpolate", "scale_factor", needed, factors))
        sizes = tuple(map(math.floor, scaled))
    pairs = list(zip(extents, sizes, strict=True))
    if aligns:
        return [(old, new, (old - 1) / (new - 1) if new > 1 else 0.0) for old, new in pairs]
    return [
        (old, new, old / new if recomputes or not factors else 1 / factors[i]) for i, (old, new) in enumerate(pairs)
    ]


@functools.lru_cache(maxsize=CACHE_SIZE)
def _way(
    mode: Mode,
    extents: Shape,
    sizes: Shape | None,
    factors: tuple[float, ...],
    aligns: bool,
    recomputes: bool,
    antialias: bool,
) -> Callable[[Tensor[Any]], Tensor[Any]]:
    axes = _axes(extents, sizes, factors, aligns, recomputes)
    if mode.startswith("nearest"):
        is_exact = mode == "nearest-exact"
        found = [
            (*_nearest_positions(old, new, step, is_exact), np.arange(new) * old // new) for old, new, step in axes
        ]
        if len(axes) < 3 and all(np.array_equal(*each) for each in found):
            return functools.partial(upsample_nearest, size=tuple([new for _, new, _ in axes]))
        return functools.partial(_nearest, axes=axes, is_exact=is_exact)

    def filter_of(old: int, new: int, step: float) -> Filter | None:
        if old == new and (step == 1 or mode != "bicubic" or antialias):
            return None
        if mode == "area":
            return Filter(share_means, old, new)
        return Filter(_antialiasing if antialias else _interpolating, old, new, (step, mode == "bicubic", aligns))

    return functools.partial(filtered, filters=tuple([filter_of(*each) for each in axes]))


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
    """Resize the one to three axes after `(batch, channels)` to `size`, or by `scale_factor`, as PyTorch does.

    Give exactly one of the two, as one number or one for each axis.

    - `mode` is `"linear"` for one axis, `"bilinear"` or `"bicubic"` for two, and `"trilinear"` for three. `"nearest"`,
      `"nearest-exact"` and `"area"` take any number of axes. Only the nearest modes take other dtypes than floats.
    - With `align_corners`, the centres of the outermost entries stay in place, and otherwise their edges.
    - With `recompute_scale_factor`, the new entries are placed by the ratio of the sizes, and not by `scale_factor`.
    - `antialias` averages over all the entries that one entry of a smaller result covers. Like `align_corners`, it is
      only for the linear and cubic modes.
    """
    op = "interpolate"
    one_of(op, "mode", mode, _MODES)
    arguments.tensor(op, "x", x, None if mode.startswith("nearest") else FLOATS)
    extents, ranks = x.layout.shape[2:], (_AXES[mode],) if mode in _AXES else (1, 2, 3)
    if len(extents) not in ranks or 0 in extents:
        needed = f"(batch, channels) and {' or '.join(map(str, ranks))} more axes that are not empty, for {mode}"
        raise ArgumentError(needs(op, "x", needed, f"shape {x.shape}"))
    if mode not in _AXES and (align_corners is not None or antialias):
        raise ArgumentError(needs(op, "mode", "a linear or cubic one for align_corners or antialias", mode))
    if (size is None) == (scale_factor is None):
        raise ArgumentError(needs(op, "one of size and scale_factor", "given", "neither" if size is None else "both"))
    sizes, factors = None if size is None else per_axis(op, "size", size, len(extents), 1), list[float]()
    if scale_factor is not None:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(extents)
        factors = [as_float(op, "scale_factor", each) for each in given]
    aligns = align_corners is not None and as_flag(op, "align_corners", align_corners)
    recomputes = recompute_scale_factor is not None and as_flag(op, "recompute_scale_factor", recompute_scale_factor)
    return _way(mode, extents, sizes, tuple(factors), aligns, recomputes, as_flag(op, "antialias", antialias))(x)


def pixel_shuffle(x: Tensor[S], /, upscale_factor: int) -> Tensor[S]:
    """Move channels into space: `(..., channels * r * r, height, width)` to `(..., channels, height * r, width * r)`.

    `r` is `upscale_factor`. The result is a copy.
    """
    op = "pixel_shuffle"
    arguments.tensor(op, "x", x)
    arguments.least_rank(op, "x", x, 3)
    (*batch, channels, height, width), r = x.shape, as_int(op, "upscale_factor", upscale_factor, 1)
    if channels % (r * r):
        raise ArgumentError(needs(op, "the channels", f"a multiple of {r * r}", channels))
    blocks = reshape(x, (math.prod(batch), channels // (r * r), r, r, height, width))
    shape = (*batch, channels // (r * r), height * r, width * r)
    return wrap(permute_dims(blocks, (0, 1, 4, 2, 5, 3)).copy().storage, dense(shape))
