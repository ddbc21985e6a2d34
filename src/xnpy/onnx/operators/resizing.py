"""Resizing, and sampling at any places."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import numpy as np

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.table import operator
from xnpy.onnx.values import Exact, Host, axis_in, on_device, spread_on, widened

Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class _Axis(NamedTuple):
    old: int
    new: int
    scale: float
    start: float = 0
    end: float = 1

    def places(self, mode: Coordinates, dtype: type[np.floating[Any]] = np.float64) -> Host:
        """Where in the input each entry of the result lies."""
        (old, new, scale, start, end), steps = self, np.arange(self.new, dtype=dtype)
        if mode in ("align_corners", "tf_crop_and_resize"):
            if new == 1:
                return steps + (start + end) / 2 * (old - 1) * (mode != "align_corners")
            return steps * ((end - start) * (old - 1)) / (new - 1) + start * (old - 1)
        if mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
            return steps / scale
        shift = {"tf_half_pixel_for_nn": 0.5, "half_pixel_symmetric": (old - new / scale) / 2}.get(mode, 0)
        return (steps + 0.5) / scale - 0.5 + shift


_ROUNDINGS: Final[dict[Rounding, Callable[[Host], Host]]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _nearest(x: Tensor[Any], places: dict[int, Host], rounding: Rounding) -> Tensor[Any]:
    rounded = _ROUNDINGS[rounding]
    ids = {axis: rounded(each).clip(0, x.shape[axis] - 1).astype(np.int64) for axis, each in places.items()}
    repeats = all(np.array_equal(each, np.arange(each.size) * x.shape[axis] // each.size) for axis, each in ids.items())
    if x.ndim in (3, 4) and min(ids) >= 2 and repeats:
        return nn.upsample_nearest(x, [ids[axis].size if axis in ids else x.shape[axis] for axis in range(2, x.ndim)])
    for axis, each in ids.items():
        x = xnpy.take(x, on_device(each, x.device), axis=axis)
    return x


def _weighted(
    x: Tensor[Any], axis: int, places: Host, cubic: float | None, spread: float, excludes_outside: int
) -> Tensor[Any]:
    """Along one axis. `cubic` is that kernel's coefficient, and `spread` widens the kernel."""
    reach = math.ceil((1 if cubic is None else 2) * spread)
    ids = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    far = np.abs(ids - places) / spread
    if cubic is None:
        weights = np.maximum(1 - far, 0)
    else:
        inner, outer = ((cubic + 2) * far - (cubic + 3)) * far**2 + 1, cubic * (far - 1) * (far - 2) ** 2
        weights = np.where(far <= 1, inner, outer * (far < 2))
    weights *= (ids >= 0) & (ids < x.shape[axis]) if excludes_outside else 1
    weights /= np.where((totals := weights.sum(axis=0)) == 0, 1, totals)
    taps = zip(on_device(ids.clip(0, x.shape[axis] - 1), x.device), on_device(weights, x.device, x.dtype), strict=True)
    terms = (xnpy.take(x, each, axis=axis) * spread_on(axis, weight, x.ndim) for each, weight in taps)
    total: Tensor[Any] = sum(terms, next(terms))
    return total


def _axes(
    shape: list[int], scales: list[float] | None, sizes: list[int] | None, policy: str, region: list[float]
) -> list[_Axis]:
    if not sizes:
        # The product is taken in float32, as a scale of 0.6 is slightly more or less there.
        sizes = [int(np.float32(old) * np.float32(scale)) for old, scale in zip(shape, scales or (), strict=True)]
    else:
        scales = [new / old for old, new in zip(shape, sizes, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(shape)
            sizes = [int(old * scales[0] + 0.5) for old in shape]
    ends = [region[: len(shape)], region[len(shape) :]] if region else []
    return list(itertools.starmap(_Axis, zip(shape, sizes, scales or (), *ends, strict=True)))


@operator("Resize", since=11)
def resize(
    x: Tensor[Any],
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor[Any]:
    coordinates, chosen = coordinate_transformation_mode, [axis_in(x.ndim, each) for each in axes or range(x.ndim)]
    region = roi or [] if coordinates == "tf_crop_and_resize" else []
    all_axes = _axes([x.shape[each] for each in chosen], scales, sizes, keep_aspect_ratio_policy, region)
    changed = {axis: each for axis, each in zip(chosen, all_axes, strict=True) if each != (each.old, each.old, 1, 0, 1)}
    places = {axis: each.places(coordinates) for axis, each in changed.items()}
    if not changed:
        return x
    if mode == "nearest":
        # PyTorch and onnxruntime divide in float32, where 4 / 0.8 is 5 and not just under it.
        result = _nearest(
            x, {axis: each.places(coordinates, np.float32) for axis, each in changed.items()}, nearest_mode
        )
    elif mode == "linear" and not antialias and (usual := _as_pytorch(x, changed, places)) is not None:
        result = usual
    else:
        result, cubic = widened(x), cubic_coeff_a if mode == "cubic" else None
        for axis, each in changed.items():
            result = _weighted(
                result, axis, places[axis], cubic, max(1 / each.scale, 1) if antialias else 1, exclude_outside
            )
        result = xnpy.astype(result if x.dtype.is_float else xnpy.round(result), x.dtype, copy=False)
    for axis, place in places.items() if region else ():
        is_outside = on_device(spread_on(axis, (place < 0) | (place > x.shape[axis] - 1), x.ndim), x.device)
        result = xnpy.where(is_outside, extrapolation_value if x.dtype.is_float else int(extrapolation_value), result)
    return result


def _as_pytorch(x: Tensor[Any], changed: dict[int, _Axis], places: dict[int, Host]) -> Tensor[Any] | None:
    """Linear resizing by `nn.interpolate`, if that has these places."""
    if (
        x.ndim not in (3, 4, 5)
        or min(changed) < 2
        or not x.dtype.is_float
        or not all(each.new for each in changed.values())
    ):
        return None
    by_size = {axis: _Axis(each.old, each.new, each.new / each.old) for axis, each in changed.items()}
    for aligns in False, True:
        theirs = (each.places("align_corners" if aligns else "half_pixel") for each in by_size.values())
        if all(np.allclose(a, b, rtol=1e-7, atol=1e-7) for a, b in zip(theirs, places.values(), strict=True)):
            sizes = [changed[axis].new if axis in changed else x.shape[axis] for axis in range(2, x.ndim)]
            mode: Any = ("linear", "bilinear", "trilinear")[x.ndim - 3]
            return nn.interpolate(x, sizes, mode=mode, align_corners=aligns)
    return None


@operator("Upsample", since=7)
@operator("Resize", since=10)
def upsample(x: Tensor[Any], scales: list[float], *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor[Any]:
    ways: dict[Rounding, Any] = {"ceil": min, "floor": max}
    for rounding, choose in ways.items():
        # The axes that shrink round up, and those that grow round down.
        own = [choose(scale, 1.0) for scale in scales]
        x = resize(x, None, own, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x


def _corners(
    place: Tensor[Any], length: int, is_nearest: bool, padding: str, aligns: int
) -> list[tuple[Tensor[Any], Tensor[Any]]]:
    """The positions around places from -1 to 1 on one axis, each with its weight."""
    low, width = (0.0, length - 1) if aligns else (-0.5, length)
    place = (place + 1) * (width / 2)
    if padding == "reflection":
        place = width - abs(place % (2 * width) - width) if width else place * 0
    place = place + low if padding == "zeros" else xnpy.clip(place + low, 0, length - 1)
    first = xnpy.round(place) if is_nearest else xnpy.floor(place)
    weighted = (
        [(first, xnpy.ones_like(place))] if is_nearest else [(first, first + 1 - place), (first + 1, place - first)]
    )
    return [
        (xnpy.clip(xnpy.astype(at, xnpy.int64), 0, length - 1), xnpy.where((at >= 0) & (at < length), weight, 0.0))
        for at, weight in weighted
    ]


@operator("GridSample")
def grid_sample(
    x: Tensor[Any],
    grid: Exact,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor[Any]:
    (batch, channels, *sizes), points = x.shape, math.prod(grid.shape[1:-1])
    # The grid lists the last axis first.
    places = xnpy.unstack(widened(grid).reshape((batch, 1, points, len(sizes))), axis=-1)[::-1]
    axes = [_corners(*each, mode == "nearest", padding_mode, align_corners) for each in zip(places, sizes, strict=True)]
    values, total = widened(x).reshape((batch, channels, math.prod(sizes))), None
    for corner in itertools.product(*axes):
        (ids, weight), *later = corner
        for (at, share), length in zip(later, sizes[1:], strict=True):
            ids, weight = ids * length + at, weight * share
        term = xnpy.take_along_axis(values, ids) * xnpy.astype(weight, values.dtype, copy=False)
        total = term if total is None else total + term
    assert total is not None
    return xnpy.astype(total, x.dtype, copy=False).reshape((batch, channels, *grid.shape[1:-1]))
