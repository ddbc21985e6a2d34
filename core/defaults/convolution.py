"""Convolutions as products with one batch entry for each group."""

import itertools
import math

from xnpy.core.defaults.view import View, pieces
from xnpy.core.plans import Conv, ConvTranspose
from xnpy.core.storage import AnyBackend, Storage


def _with_bias(sums: View, bias: Storage | None) -> View:
    return sums if bias is None else sums + View.dense(sums.backend, bias, sums.shape[1], 1, 1).widened()


def conv2d(backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, bias: Storage | None, plan: Conv) -> None:
    if plan._is_far_flung:
        return _tap_by_tap(backend, dst, src, weight, bias, plan)
    result = View(backend, dst, plan.dst)
    channels, groups, depth = result.shape[1], plan.groups, math.prod(plan.weight.shape[1:])
    filters = View(backend, weight, plan.weight).widened().reshape(groups, channels // groups, depth)
    image = View(backend, src, plan.src).widened().padded(plan.padding, 0.0)
    windows = image.windows(plan.weight.shape[2:], plan.stride, plan.dilation, result.shape[2:])
    axis = max((0, 2, 3), key=lambda axis: result.shape[axis])
    for start, count in pieces(result.shape[axis], windows.layout.size // result.shape[axis]):
        part = result.narrow(axis, start, count)
        batch, _, height, width = part.shape
        columns = (
            windows.narrow(axis, start, count).permute(1, 4, 5, 0, 2, 3).reshape(groups, depth, batch * height * width)
        )
        part.assign(_with_bias((filters @ columns).reshape(channels, batch, height, width).permute(1, 0, 2, 3), bias))


def conv_transpose2d(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, bias: Storage | None, plan: ConvTranspose
) -> None:
    if plan._is_far_flung:
        return _tap_by_tap(backend, dst, src, weight, bias, plan)
    batch, in_channels, height, width = plan.src.shape
    _, channels, dst_height, dst_width = plan.dst.shape
    groups, (_, _, *kernel), (top, left) = plan.groups, plan.weight.shape, plan.padding
    x = View(backend, src, plan.src).widened().permute(1, 0, 2, 3)
    x = x.reshape(groups, in_channels // groups, batch * height * width)
    filters = View(backend, weight, plan.weight).widened()
    # Every tap lands inside `sums`, from which the padding is cut at the end.
    sums = x.full((channels, batch, dst_height + 2 * top, dst_width + 2 * left), 0.0)
    targets = sums.windows(tuple(kernel), plan.stride, plan.dilation, (height, width))
    for row in range(kernel[0]):
        for column in range(kernel[1]):
            tap = filters.narrow(2, row, 1).narrow(3, column, 1).reshape(groups, x.shape[1], channels // groups)
            target = targets.narrow(4, row, 1).narrow(5, column, 1)
            target.binary("add", (tap.permute(0, 2, 1) @ x).reshape(*target.shape), into=target)
    cropped = sums.narrow(2, top, dst_height).narrow(3, left, dst_width).permute(1, 0, 2, 3)
    View(backend, dst, plan.dst).assign(_with_bias(cropped, bias))


def _links(plan: Conv | ConvTranspose, axis: int, near: int, far: int) -> list[tuple[int, int, int, int]]:
    """The taps that join a position i of an axis `near` long to i * stride + shift of one `far` long.

    Each is given as (tap, the first such i, its partner, how many such i there are).
    """
    stride, links = plan.stride[axis], []
    for tap in range(plan.weight.shape[2 + axis]):
        shift = tap * plan.dilation[axis] - plan.padding[axis]
        start, stop = max(0, -(shift // stride)), min(near, -((shift - far) // stride))
        if start < stop:
            links.append((tap, start, start * stride + shift, stop - start))
    return links


def _tap_by_tap(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, bias: Storage | None, plan: Conv | ConvTranspose
) -> None:
    """A convolution or its transpose whose steps or padding are huge. It stores no padding, and cannot overflow."""
    transposed, groups = isinstance(plan, ConvTranspose), plan.groups
    batch, channels, *extents = plan.dst.shape
    x = View(backend, src, plan.src).widened().permute(1, 0, 2, 3)
    filters = View(backend, weight, plan.weight).widened()
    sums = x.full((channels, batch, *extents), 0.0)
    near, far = (x, sums) if transposed else (sums, x)
    for links in itertools.product(*(_links(plan, axis, near.shape[2 + axis], far.shape[2 + axis]) for axis in (0, 1))):
        matrices, here, there = filters, near, far
        for axis, (tap, start, partner, count) in enumerate(links, 2):
            matrices, here = matrices.narrow(axis, tap, 1), here.narrow(axis, start, count)
            there = there.narrow(axis, partner, count, plan.stride[axis - 2])
        inputs, target = (here, there) if transposed else (there, here)
        matrices = matrices.reshape(groups, filters.shape[0] // groups, filters.shape[1])
        columns = inputs.reshape(groups, x.shape[0] // groups, math.prod(inputs.shape[1:]))
        terms = (matrices.permute(0, 2, 1) if transposed else matrices) @ columns
        target.binary("add", terms.reshape(*target.shape), into=target)
    View(backend, dst, plan.dst).assign(_with_bias(sums.permute(1, 0, 2, 3), bias))
