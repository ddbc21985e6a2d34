"""Keeping the channels innermost between the convolutions that a backend does faster so.

First each such convolution gets an input and a result of its own in that order, with a copy on either side. Then the
order spreads through programs to every temporary that only programs use. Later passes remove the copies.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from xnpy.core.dtypes import DType
from xnpy.core.footprints import Footprint, footprint_of
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Draft, Formula, Step
from xnpy.core.graph.fusion.kernels import Kernel, Product, access_of
from xnpy.core.graph.fusion.lowering import layout_of
from xnpy.core.graph.fusion.timeline import Timeline
from xnpy.core.graph.fusion.translating import Operand, Writer
from xnpy.core.graph.fusion.walks import in_shape_of, locate
from xnpy.core.graph.graph import Buffer, Value
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.storage import AnyBackend


class _Images(NamedTuple):
    """A dense buffer, seen as a batch of images."""

    batch: int
    channels: int
    pixels: int

    @property
    def channels_first(self) -> Footprint:
        return Footprint(self[:], (self.channels * self.pixels, self.pixels, 1))

    @property
    def channels_last(self) -> Footprint:
        return Footprint(self[:], (self.channels * self.pixels, 1, self.channels))


def _channels_last(shape: Shape) -> Layout:
    _, channels, height, width = shape
    return layout_of(shape, (height * width * channels, 1, width * channels, channels))


def prefers_channels_last(kernel: Kernel, backend: AnyBackend) -> bool:
    if not (product := kernel.product) or isinstance(product.plan, Gemm):
        return False
    return backend.prefers_channels_last(product.plan, product.lhs.buffer.dtype)


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _copy(dtype: DType, dst: Footprint, src: Footprint) -> Formula | None:
    writer = Writer()
    return writer.finish(Operand(0, dtype, dst), writer.load(Operand(1, dtype, src)))


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _relaid(formula: Formula, slot: int, old: Footprint, new: Footprint) -> Formula | None:
    """The formula for a buffer whose elements have moved from one footprint to another of the same shape."""
    for i in [i for i, step in enumerate(formula.stores + formula.loads) if step.slot == slot]:
        if not (found := locate((formula.stores + formula.loads)[i].footprint, old)):
            return None
        formula = formula.split(found[0])
    walks = {x.footprint: in_shape_of(x.footprint, old) for x in formula.stores + formula.loads if x.slot == slot}
    moved = {footprint: walk.of(new) for footprint, walk in walks.items() if walk}
    if len(moved) < len(walks):
        return None

    def placed(step: Step) -> Step:
        return step.at(moved[step.footprint]) if step.slot == slot else step

    draft = Draft()
    positions = draft.include(formula, lambda load: draft.add(placed(load)))
    draft.stores += [placed(store).reading(positions) for store in formula.stores]
    return draft.finish(formula.rows)


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _reading(plan: Conv | ConvTranspose, src: Layout) -> Conv | ConvTranspose:
    return plan._with_layouts(src, plan.weight, plan.dst)


def _isolated(kernel: Kernel, timeline: Timeline, seeds: dict[Buffer, int]) -> list[Kernel]:
    """A convolution that prefers its channels last, as a copy, itself in that order, and a copy back.

    Its two new buffers go to `seeds`, with their batch size. Any other kernel is returned alone.
    """
    formula, product, line = kernel.formula, kernel.product, kernel.parts[0].line
    if (
        not formula
        or not product
        or isinstance(product.plan, Gemm)
        or not prefers_channels_last(kernel, timeline.backend)
    ):
        return [kernel]
    plan, (src, given), (dst, written) = product.plan, access_of(product.lhs), kernel.writes[0]
    wanted = footprint_of(plan.dst, written.offset)
    new_src, new_dst = Buffer(src.dtype, plan.src.size, line), Buffer(dst.dtype, plan.dst.size, line)
    src_layout, dst_layout = _channels_last(plan.src.shape), _channels_last(plan.dst.shape)
    after = _relaid(formula, formula.stores[0].slot, wanted, footprint_of(dst_layout))
    if not after or len(kernel.writes) > 1 or any(buffer is dst for buffer, _ in kernel.reads):
        return [kernel]
    product = Product(_reading(plan, src_layout), Value(new_src, src_layout), product.rhs)
    kernels = [
        Kernel(kernel.parts, _copy(src.dtype, footprint_of(src_layout), given), (new_src, src)),
        Kernel(kernel.parts, after, tuple([new_dst if each is dst else each for each in kernel.buffers]), product),
        Kernel(kernel.parts, _copy(dst.dtype, wanted, footprint_of(dst_layout)), (dst, new_dst)),
    ]
    if not all(map(timeline.is_taken, kernels)):
        return [kernel]
    seeds[new_src] = seeds[new_dst] = plan.src.shape[0]
    return kernels


def _neighbours(kernel: Kernel, buffer: Buffer, batch: int) -> Iterator[tuple[Buffer, _Images]]:
    """A program's buffers that have their channels first where `buffer` has them last, each with its shape."""
    accesses = kernel.writes + kernel.reads
    strides = next(footprint.strides for each, footprint in accesses if each is buffer)
    if kernel.program and 1 in strides:
        for other, footprint in accesses:
            pixels = footprint.strides[strides.index(1)]
            if pixels > 1 and other.count % (batch * pixels) == 0:
                yield other, _Images(batch, other.count // (batch * pixels), pixels)


def _users(timeline: Timeline, buffer: Buffer) -> list[int]:
    return sorted({*timeline.writers(buffer), *timeline.readers(buffer)})


def _reorder(timeline: Timeline, buffer: Buffer, images: _Images) -> bool:
    """Put a temporary's channels last, if all its users can follow."""
    if timeline.is_visible(buffer):
        return False
    changed = {}
    for position in _users(timeline, buffer):
        user = timeline[position]
        if not user.program:
            return False
        formula = _relaid(user.program, user.buffers.index(buffer), images.channels_first, images.channels_last)
        if not formula or not timeline.is_taken(kernel := Kernel(user.parts, formula, user.buffers)):
            return False
        changed[position] = kernel
    for each in changed.items():
        timeline.replace(*each)
    return True


def put_channels_last(timeline: Timeline) -> None:
    pending: dict[Buffer, int] = {}
    timeline.reset(each for kernel in timeline for each in _isolated(kernel, timeline, pending))
    seen = set(pending)
    while pending:
        buffer, batch = pending.popitem()
        for position in _users(timeline, buffer):
            for other, images in _neighbours(timeline[position], buffer, batch):
                if other not in seen:
                    seen.add(other)
                    if _reorder(timeline, other, images):
                        pending[other] = batch
