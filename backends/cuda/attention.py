"""The causal mask and fused attention."""

import functools
from collections.abc import Sequence
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import attention_launches, attention_ways, hopper_attention
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.attention_ways import IN_TURNS
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.integers import integers_at, readable
from xnpy.backends.cuda.launch import FLOATS, PACK_BYTES, Template, divisor, each, grid_for, strides_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.optional import address_of
from xnpy.core import defaults
from xnpy.core.accepting import accepts
from xnpy.core.defaults.view import View
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import AnyAttention, Attention, ExtendedAttention
from xnpy.core.rules.attention import MERGED_HEADS, PACKED, PAGED
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS

_CAUSALITY_MASK: Final = Template("attention.cu", "causality_mask", each(FLOATS))
_ATTENTION, _SINKS = Struct("attention.cuh", "Attention"), Struct("attention.cuh", "Sinks")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _is_aligned(layout: Layout) -> bool:
    """Whether every row of a half type is whole aligned packs, if the first element is aligned."""
    *outer, step = layout.strides
    return step == 1 and not any(2 * n % PACK_BYTES for n in (*outer, layout.shape[3]))


def _has_aligned_rows(x: View) -> bool:
    return x.address % PACK_BYTES == 0 and _is_aligned(x.layout)


def _dense_copy(x: View, axes: int) -> View:
    """A copy costs little beside the products. What repeats along one of the first `axes` is copied only once."""
    distinct = x
    for axis, stride in enumerate(x.layout.strides[:axes]):
        distinct = distinct if stride else distinct.narrow(axis, 0, 1)
    return distinct.copy().broadcast_to(x.shape)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _sizes(
    plan: AnyAttention,
    layouts: tuple[Layout, ...],
    mask: tuple[int, int],
    sinks: Slots,
    integers: tuple[Slots, ...],
    fault: int,
) -> Slots:
    """The kernels' `Attention`. The layouts are of q, k, v and the mask, and `mask` is an address and an item size."""
    (_, heads, queries, dim), (outer, kv_heads, page_size, value_dim) = plan.q.shape, plan.v.shape
    is_paged = plan.most_pages is not None
    rows = Layout(plan.dst.shape, tuple(stride // value_dim for stride in plan.dst.strides))
    # All packed sequences have the one batch entry.
    q, result = (x.broadcast_to((plan.sequences, *x.shape[1:])) for x in (layouts[0], rows))
    k, v = (x if is_paged else x.broadcast_to((plan.sequences, *x.shape[1:])) for x in layouts[1:3])
    (lengths, q_starts, kv_starts, pages), (behind, ahead) = integers, plan.reach
    return _ATTENTION.of(
        scale=plan.scale / (plan.softcap or 1),
        softcap=plan.softcap or 0,
        mask=mask[0],
        sinks=sinks,
        lengths=lengths,
        q_starts=q_starts,
        kv_starts=kv_starts,
        pages=pages,
        fault=fault,
        op=OP_CODES["attention" if isinstance(plan, Attention) else "extended_attention"],
        is_capped=plan.softcap is not None,
        mask_itemsize=mask[1],
        sequences=plan.sequences,
        kv_heads=kv_heads,
        ratio=heads // kv_heads,
        queries=queries,
        keys=plan.most_keys,
        dim=dim,
        value_dim=value_dim,
        behind=behind,
        ahead=ahead,
        most_pages=plan.most_pages or 0,
        page_count=outer,
        page_size=divisor(page_size if is_paged else 1),
        q=strides_of(q),
        k=strides_of(k),
        v=strides_of(v),
        of_mask=strides_of(layouts[3]),
        of_result=strides_of(result),
    )


def _attend(
    backend: CudaOps,
    dst: CudaStorage,
    operands: list[View],
    mask: CudaStorage | None,
    sinks: CudaStorage | None,
    integers: Sequence[CudaStorage | None],
    plan: AnyAttention,
) -> bool:
    """False if no kernel takes the call. The integers are `readable`, in the order of the op's `checks_on_device`."""
    stream, aligned = backend._stream, map(_has_aligned_rows, (View(backend, dst, plan.dst), *operands))
    if not (ways := attention_ways.choose(stream.device, plan, dst.dtype, *aligned)):
        return False
    (whole, split, division), bias = ways, mask and plan.mask and View(backend, mask, plan.mask)
    if whole:
        for i in whole.copied:
            operands[i] = _dense_copy(operands[i], 2 if whole.template is IN_TURNS else 3)
        if bias and whole.template is IN_TURNS and not hopper_attention.takes_mask(bias.layout):
            bias = _dense_copy(bias, 3)
    (q, k, v), given = operands, [each for each in integers if each]
    logits = _SINKS.of(logits=address_of(sinks), itemsize=sinks.dtype.itemsize if sinks else 0)
    sizes = _sizes(
        plan,
        (q.layout, k.layout, v.layout, (bias or q).layout),
        (bias.address, bias.dtype.itemsize) if bias else (0, 0),
        logits,
        tuple(map(integers_at, integers)),
        stream.fault_address() if given else 0,
    )
    call = attention_launches.Call(backend, dst, operands, plan, sizes, logits, given)
    if whole:
        attention_launches.whole_sequences(call, whole, division.most_queries)
    if split:
        attention_launches.split_keys(call, split, division)
    return True


class AttentionOps(CudaOps):
    @override
    def apply_causality_mask(
        self, dst: CudaStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0
    ) -> None:
        total = batch * queries * keys
        _CAUSALITY_MASK.launch(
            self._stream,
            (NAMES[dst.dtype],),
            grid_for(total),
            dst=dst.byte_offset,
            total=total,
            queries=queries,
            keys=keys,
            offset=offset,
        )

    @override
    @accepts(options=[FLOAT32_PARAMETERS, MERGED_HEADS])
    def attention(
        self,
        dst: CudaStorage,
        q: CudaStorage,
        k: CudaStorage,
        v: CudaStorage,
        mask: CudaStorage | None = None,
        kv_len: CudaStorage | None = None,
        /,
        *,
        plan: Attention,
    ) -> None:
        operands = [View(self, q, plan.q), View(self, k, plan.k), View(self, v, plan.v)]
        integers = readable(self, kv_len, plan.sequences), None, None, None
        if not _attend(self, dst, operands, mask, None, integers, plan):
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)

    @override
    @accepts(options=[PACKED, PAGED])
    def extended_attention(
        self,
        dst: CudaStorage,
        q: CudaStorage,
        k: CudaStorage,
        v: CudaStorage,
        mask: CudaStorage | None = None,
        kv_len: CudaStorage | None = None,
        sinks: CudaStorage | None = None,
        q_starts: CudaStorage | None = None,
        kv_starts: CudaStorage | None = None,
        block_table: CudaStorage | None = None,
        /,
        *,
        plan: ExtendedAttention,
    ) -> None:
        operands = [View(self, q, plan.q), View(self, k, plan.k), View(self, v, plan.v)]
        given = zip((kv_len, q_starts, kv_starts, block_table), plan._bound_counts, strict=True)
        integers = [readable(self, x, count) for x, count in given]
        if not _attend(self, dst, operands, mask, sinks, integers, plan):
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan, sinks)
