"""Steps of a transformer layer that cross memory once where their parts would cross it two or three times."""

import functools
import math

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.kinds import GateKind
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.plans import RopeCache
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.scalars import as_flag
from xnpy.core.storage import S
from xnpy.nn.norms import per_column, rows_of
from xnpy.nn.rotary import per_entry, rope_plan
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.tensor import allocate, flat


def add_rms_norm(
    x: Tensor[S], residual: Tensor[S], /, weight: Tensor[S] | None = None, *, eps: float = 1e-5
) -> tuple[Tensor[S], Tensor[S]]:
    """`rms_norm(x + residual, weight, eps=eps)` and then the sum `x + residual`, from one pass over memory.

    `x` and `residual` have one shape and dtype.
    """
    op = "add_rms_norm"
    normed, rows, cols = rows_of(op, x)
    arguments.beside(op, "residual", residual, x)
    arguments.shaped(op, "residual", residual, x.layout.shape)
    total, gain = allocate(x.device, x.dtype, normed.layout), per_column(op, "weight", weight, x, 1)
    x.device.add_rms_norm(normed.storage, total.storage, flat(x), flat(residual), gain, rows=rows, cols=cols, eps=eps)
    return normed, total


@functools.lru_cache(maxsize=CACHE_SIZE)
def _row_stride(layout: Layout) -> int | None:
    """The step from row to row, if it is always the same and the rows are adjacent elements."""
    matrix = layout.reshape((math.prod(layout.shape[:-1]), layout.shape[-1]))
    return matrix.strides[0] if matrix and matrix.strides[0] >= 0 and matrix.strides[1] == 1 else None


def _as_rows(x: Tensor[S]) -> tuple[S, int]:
    layout, stride = x.layout, _row_stride(x.layout)
    if stride is None or layout.is_contiguous:
        return flat(x), layout.shape[-1]
    return x.device.slice(x.storage, offset=layout.start, count=layout.stop - layout.start), stride


def gated_activation(gate: Tensor[S], up: Tensor[S], /, *, activation: GateKind = "silu") -> Tensor[S]:
    """`activation(gate) * up`, rounded once, for operands of one shape, such as the halves of one projection.

    `activation` is `"silu"`, `"gelu_erf"`, `"gelu_tanh"`, `"relu"` or `"sigmoid"`.
    """
    op = "gated_activation"
    result, rows, cols = rows_of(op, gate, "gate")
    arguments.beside(op, "up", up, gate)
    arguments.shaped(op, "up", up, gate.layout.shape)
    (gates, gate_stride), (factors, up_stride) = _as_rows(gate), _as_rows(up)
    sizes = {"rows": rows, "cols": cols, "gate_stride": gate_stride, "up_stride": up_stride}
    gate.device.gated_activation(result.storage, gates, factors, kind=activation, **sizes)
    return result


@functools.lru_cache(maxsize=CACHE_SIZE)
def _cache_plan(q: Layout, k: Layout, v: Layout, tables: Shape, capacity: int, interleaved: bool) -> RopeCache:
    rope = rope_plan(q.shape, tables)
    sizes = {"table_rows": rope.table_rows, "table_stride": rope.table_stride, "table_width": rope.table_width}
    return RopeCache(q, k, v, capacity=capacity, interleaved=interleaved, **sizes)


def rope_and_cache(
    q: Tensor[S],
    k: Tensor[S],
    v: Tensor[S],
    /,
    cos: Tensor[S],
    sin: Tensor[S],
    k_cache: Tensor[S],
    v_cache: Tensor[S],
    *,
    pos: int | Tensor[S] = 0,
    interleaved: bool = False,
) -> Tensor[S]:
    """Return `q` rotated by `rope`, and write the rotated `k` and the plain `v` to the caches from step `pos` on.

    `q` is `(batch, heads, steps, head_dim)`, and `k` and `v` are `(batch, kv_heads, steps, head_dim)`. The caches are
    contiguous, of shape `(batch, kv_heads, capacity, head_dim)`. `cos`, `sin`, `pos` and `interleaved` are those of
    `rope`.
    """
    op = "rope_and_cache"
    arguments.tensor(op, "q", q, FLOATS)
    for name, x in (("k", k), ("v", v), ("k_cache", k_cache), ("v_cache", v_cache)):
        arguments.beside(op, name, x, q)
    arguments.beside(op, "cos", cos, q, PARAMETER_DTYPES[q.storage.dtype])
    arguments.beside(op, "sin", sin, cos)
    arguments.shaped(op, "sin", sin, cos.shape)
    arguments.least_rank(op, "k_cache", k_cache, 4)
    interleaved = as_flag(op, "interleaved", interleaved)
    plan = _cache_plan(q.layout, k.layout, v.layout, cos.shape, k_cache.shape[2], interleaved)
    for name, cache, layout in (("k_cache", k_cache, plan.k_cache), ("v_cache", v_cache, plan.v_cache)):
        arguments.shaped(op, name, cache, layout.shape)
        if not cache.layout.is_contiguous:
            raise ArgumentError(needs(op, name, "contiguous", cache.layout))
    result = allocate(q.device, q.dtype, dense(q.shape))
    buffers = flat(k_cache), flat(v_cache), q.storage, k.storage, v.storage, flat(cos), flat(sin)
    start = per_entry(op, "pos", pos, q) if isinstance(pos, Tensor) else pos
    q.device.rope_and_cache(result.storage, *buffers, plan=plan, pos=start)
    return result
