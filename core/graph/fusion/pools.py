"""A small pool as programs, which unlike the op can read and write any layout."""

import functools
import itertools
import math
from collections.abc import Iterator

from xnpy.core.dtypes import DType
from xnpy.core.footprints import Footprint
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Formula
from xnpy.core.graph.fusion.kernels import Kernel
from xnpy.core.graph.fusion.timeline import Timeline
from xnpy.core.graph.fusion.translating import Operand, Writer
from xnpy.core.plans import Pool
from xnpy.core.programs.program import MOST_BUFFERS


def _stretches(plan: Pool, axis: int) -> Iterator[tuple[int, int, list[int]]]:
    """Runs of windows that the padding cuts alike, as (first window, count, positions of its taps in the input)."""
    extent, count = plan.src.shape[2 + axis], plan.dst.shape[2 + axis]
    window, stride, padding = plan.window[axis], plan.stride[axis], plan.padding[axis]
    inner = range(-(-padding // stride), min((extent + padding - window) // stride + 1, count))
    first = 0
    while first < count:
        length, start = len(inner) if first in inner else 1, first * stride - padding
        yield first, length, list(range(max(start, 0), min(start + window, extent)))
        first += length


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _formulas(plan: Pool, dtype: DType, dst_offset: int, src_offset: int, averages: bool) -> list[Formula | None]:
    """A formula for the inner windows, and one for each edge and corner that the padding cuts. Each tap is a load."""
    (*_, plane, line, _), dst_strides, formulas = plan.src.strides, plan.dst.strides, []
    src_strides = (plan.src.strides[0], plane, line * plan.stride[0], plan.stride[1])
    for (top, height, ys), (left, width, xs) in itertools.product(_stretches(plan, 0), _stretches(plan, 1)):
        f, shape = Writer(), (*plan.dst.shape[:2], height, width)
        offsets = (src_offset + y * line + x for y in ys for x in xs)
        taps = [f.load(Operand(1, dtype, Footprint(shape, src_strides, offset))) for offset in offsets]
        total = functools.reduce(lambda a, b: a.apply("add" if averages else "maximum", b), taps)
        dst = Operand(0, dtype, Footprint(shape, dst_strides, dst_offset + top * dst_strides[2] + left))
        formulas.append(f.finish(dst, total / math.prod(plan.window) if averages else total))
    return formulas


def _as_programs(kernel: Kernel, timeline: Timeline) -> list[Kernel]:
    """The kernels that do a small pool's work, or else this one."""
    node = kernel.node
    if kernel.formula or not node or not isinstance(plan := node.keywords.get("plan"), Pool):
        return [kernel]
    dst, src = node.values
    averages, has_one_divisor = node.method.op.name == "avg_pool2d", plan.count_include_pad and not plan.ceil_mode
    if math.prod(plan.window) >= MOST_BUFFERS or dst.buffer is src.buffer or (averages and not has_one_divisor):
        return [kernel]
    formulas = _formulas(plan, dst.buffer.dtype, dst.offset, src.offset, averages)
    pieces = [Kernel((node,), formula, (dst.buffer, src.buffer)) for formula in formulas if formula]
    return pieces if len(pieces) == len(formulas) and all(map(timeline.is_taken, pieces)) else [kernel]


def expand_pools(timeline: Timeline) -> None:
    if any(kernel.node and isinstance(kernel.node.keywords.get("plan"), Pool) for kernel in timeline):
        timeline.reset(each for kernel in timeline for each in _as_programs(kernel, timeline))
