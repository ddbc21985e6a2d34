"""Turning `softmax(q @ k.mT * scale + mask) @ v`, as people write it, into the op that never stores the scores."""

import functools
import math
from typing import Final, NamedTuple

from xnpy.core.definition import method_of, takes
from xnpy.core.dtypes import DType, bool_
from xnpy.core.footprints import Footprint, footprint_of
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Draft, Formula, Step
from xnpy.core.graph.fusion.kernels import Kernel, access_of, kernel_of, parts_of
from xnpy.core.graph.fusion.lowering import layout_of
from xnpy.core.graph.fusion.timeline import Timeline
from xnpy.core.graph.fusion.translating import Operand, Writer
from xnpy.core.graph.fusion.walks import Walk, in_shape_of, locate, packed
from xnpy.core.graph.graph import Buffer, Node, Value
from xnpy.core.layout import Layout, Shape, dense
from xnpy.core.plans import Attention, Gemm
from xnpy.core.storage import AnyBackend, is_host

_WIDEST_HEAD: Final = 128
"""Wider heads leave a fused kernel few registers, and make the scores a small part of the work."""


class _Softmax(NamedTuple):
    """What a formula does to the scores before their softmax."""

    scores: Step
    scale: float
    mask: int | None = None
    """The position of the step that is added to the scores, or of the condition that selects among them."""
    hides: bool = False
    """Whether that condition holds for the keys that are left out."""


def takes_attention(backend: AnyBackend, node: Node) -> bool:
    dst, mask = node.arguments[0], node.arguments[4]
    return takes(backend, node.method.op.name, node.keywords["plan"], dst=dst.buffer, mask=mask and mask.buffer)


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _as_softmax(formula: Formula, slot: int) -> _Softmax | None:
    """Match a formula against a softmax of scaled and masked scores, which it loads from `slot`."""
    steps, dtype = formula.steps, formula.stores[0].dtype

    def bare(i: int) -> int:
        while steps[i].kind == "narrow" or (steps[i].kind == "cast" and steps[i].dtype is dtype):
            (i,) = steps[i].operands
        return i

    def operands(i: int, kind: str) -> list[int]:
        """The first two operands of step i, or -1 for both if it is not of this kind."""
        return [*map(bare, steps[i].operands), -1][:2] if i >= 0 and steps[i].kind == kind else [-1, -1]

    powers, total = operands(bare(formula.stores[0].operands[0]), "div")
    value, peak = operands(operands(powers, "exp")[0], "sub")
    if value < 0 or operands(total, "sum")[0] != powers or operands(peak, "max")[0] != value:
        return None
    # A mask may be anything that has neither the scores nor a reduction in it.
    varies: list[bool] = []
    for step in steps:
        varies.append(step.slot == slot or step.kind in ("sum", "max", "min") or any(varies[i] for i in step.operands))
    mask, hides, scale, step = None, False, 1.0, steps[value]
    if step.kind == "add":
        mask, value = sorted(step.operands, key=varies.__getitem__)
    elif step.kind == "where":
        mask, (other, value) = step.operands[0], sorted(step.operands[1:], key=varies.__getitem__)
        hides = value == step.operands[2]
        if steps[bare(other)].number != "-inf":
            return None
    while (step := steps[bare(value)]).kind in ("mul", "div"):
        value, factor = step.operands if varies[step.operands[0]] or step.kind == "div" else step.operands[::-1]
        if not (number := float(steps[factor].number or 0)):
            return None
        scale = scale * number if step.kind == "mul" else scale / number
    fits = step.slot == slot and math.isfinite(scale) and (mask is None or not varies[mask])
    return _Softmax(step, scale, mask, hides) if fits else None


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _mask_formula(formula: Formula, softmax: _Softmax, walk: Walk, slot: int) -> tuple[Formula, Shape] | None:
    """A formula that makes the mask, and the mask's shape without its repeated rows.

    It stores the mask to `slot`. To the next slot it stores a flag for each row: NaN if no key is left, else 0.
    """
    assert softmax.mask is not None
    moved, draft, used = formula.moved(lambda step: walk.of(step.footprint), 1), Draft(), {softmax.mask}
    for i in reversed(range(softmax.mask + 1)):
        used.update(moved.steps[i].operands if i in used else ())
    strides = [moved.steps[i].footprint.strides for i in used if moved.steps[i].kind == "load"]
    shape = (*(n if any(each[axis] for each in strides) else 1 for axis, n in enumerate(walk.shape[:3])), walk.shape[3])
    value = draft.include(moved, lambda load: draft.add(load.at(load.footprint._replace(shape=shape))))[softmax.mask]
    made, dtype = moved.steps[softmax.mask], softmax.scores.dtype
    bias, wide = value, dtype.compute
    if made.dtype is bool_:
        if softmax.hides:
            value = draft.add(Step("eq", bool_, (value, draft.add(Step("scalar", bool_, number="0")))))
        choices = [draft.add(Step("scalar", wide, number=number)) for number in ("0.0", "-inf")]
        bias = draft.add(Step("where", wide, (value, *choices)))
    elif made.dtype not in (dtype, wide):
        return None
    peak = draft.add(Step("max", wide, (bias,)))
    draft.stores.append(Step("store", made.dtype, (value,), slot, packed(shape, range(4))))
    draft.stores.append(
        Step("store", wide, (draft.add(Step("sub", wide, (peak, peak))),), slot + 1, packed(shape, range(3)))
    )
    return (result, shape) if (result := draft.finish([3])) else None


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _restoring_nan(dtype: DType, dst: Footprint, rows: Layout) -> Formula | None:
    """Subtracts each row's flag, as the op gives zeros for a query without keys, where the softmax gave NaN."""
    writer = Writer()
    attended = writer.load(Operand(1, dtype, dst._replace(offset=0)))
    flags = writer.load(Operand(2, dtype.compute, footprint_of(rows.broadcast_to(dst.shape))))
    return writer.finish(Operand(0, dtype, dst), attended - flags)


def _heads_in(timeline: Timeline, operands: list[Value], scores: Footprint, shape: Shape) -> int:
    """The number of heads in a product's batch, as far as the softmax's shape or the copies of the operands show it."""
    pairs = [(footprint_of(dense(shape), scores.offset), scores)]
    for buffer, footprint in map(access_of, operands):
        pairs += [(footprint, timeline[link[0]].writes[0][1])] if (link := timeline.sole_link(buffer)) else []
    for found in filter(None, (locate(*pair) for pair in pairs)):
        if len(extents := [n for n, (axis, _) in zip(*found[0][:2], strict=True) if not axis]) == 2:
            return extents[1]
    return shape[0]


def _as_heads(value: Value, heads: int, *, transposed: bool = False) -> Value:
    (count, *sizes), (step, *strides), order = value.layout.shape, value.layout.strides, -1 if transposed else 1
    shape, steps = (count // heads, heads, *sizes[::order]), (step * heads, step, *strides[::order])
    return Value(value.buffer, layout_of(shape, steps, value.layout.offset), value.offset)


def _gemm_at(timeline: Timeline, position: int) -> tuple[Node, Gemm] | None:
    node = timeline[position].node
    is_plain = node and node.method.op.name == "gemm" and node.keywords["plan"].dst.is_contiguous
    return (node, node.keywords["plan"]) if node and is_plain else None


def _is_by_rows(footprint: Footprint, matrices: Value) -> bool:
    """Whether a footprint covers all of these dense matrices, with their rows along its last axis."""
    whole = access_of(matrices)[1]
    is_all = footprint == packed(footprint.shape, range(len(footprint.shape)))._replace(offset=whole.offset)
    return is_all and matrices.layout.is_contiguous and math.prod(footprint.shape) == matrices.layout.size


def _chain(timeline: Timeline, last: int) -> tuple[int, int, _Softmax] | None:
    """Match product, softmax, product, ending at `last`, where each result serves only the next of the three.

    Returns the positions of the first two, and what the softmax does to the scores.
    """
    if not (second := _gemm_at(timeline, last)) or not (link := timeline.sole_link(second[0].reads[0].buffer)):
        return None
    kernel, weights, plan = timeline[middle := link[0]], second[0].reads[0], second[1]
    if not (formula := kernel.program) or len(formula.stores) > 1 or formula.row_axes != 1:
        return None
    (store,) = formula.stores
    if not _is_by_rows(store.footprint, weights) or formula.shape[-1] != plan.k:
        return None
    for load in formula.loads:
        link = timeline.sole_link(kernel.buffers[load.slot])
        if link and link[0] < middle < last and (first := _gemm_at(timeline, link[0])):
            (scores,) = first[0].writes
            is_alike = scores.layout.shape == weights.layout.shape
            if is_alike and load.dtype is store.dtype and _is_by_rows(load.footprint, scores):
                return (link[0], middle, softmax) if (softmax := _as_softmax(formula, load.slot)) else None
    return None


def _replacements(timeline: Timeline, first: int, middle: int, last: int, softmax: _Softmax) -> dict[int, list[Kernel]]:
    """The kernels that take the place of a chain's three, by position. It is empty if the chain should stay."""
    (scores, q, k), (dst, _, v) = timeline[first].parts[0].values, (final := timeline[last].parts[0]).values
    kernel, dtype, backend = timeline[middle], dst.buffer.dtype, timeline.backend
    sources = [access_of(value) for value in (q, k, v)]
    # On a GPU the op beats the library's two products only with tensor cores, which need a half type.
    pays = (dtype.is_half or is_host(backend)) and max(q.layout.shape[2], v.layout.shape[2]) <= _WIDEST_HEAD
    if not pays or not timeline.stay_unwritten(sources[:2], first, last):
        return {}
    heads = _heads_in(timeline, [q, k, v], softmax.scores.footprint, scores.layout.shape)
    scores, q, k, v = (
        *(_as_heads(x, heads) for x in (scores, q)),
        _as_heads(k, heads, transposed=True),
        _as_heads(v, heads),
    )
    buffer, written = access_of(_as_heads(dst, heads))
    result, mask, before, after = Value(buffer, dense(written.shape), written.offset), None, [], []
    if softmax.mask is not None:
        walk = in_shape_of(access_of(scores)[1], softmax.scores.footprint)
        if not (found := walk and _mask_formula(kernel.formula, softmax, walk, len(kernel.buffers))):
            return {}
        (formula, shape), attended = found, Buffer(dtype, result.layout.size, final.line)
        mask = Value(Buffer(formula.stores[0].dtype, math.prod(shape), final.line), dense(shape))
        flags, result = Buffer(dtype.compute, math.prod(shape[:3]), final.line), Value(attended, result.layout)
        before = [Kernel(kernel.parts, formula, (*kernel.buffers, mask.buffer, flags))]
        after = [Kernel((final,), _restoring_nan(dtype, written, dense((*shape[:3], 1))), (buffer, attended, flags))]
    plan = Attention(q.layout, k.layout, v.layout, mask and mask.layout, scale=softmax.scale)
    nodes = (*timeline[first].parts, *kernel.parts, final)
    arguments = result, q, k, v, mask and mask._replace(layout=plan.mask or mask.layout), None
    node = Node(method_of(type(backend), "attention"), arguments, {"plan": plan}, final.line, parts_of(nodes))
    is_taken = takes_attention(backend, node) and all(map(timeline.is_taken, before + after))
    if not is_taken or not timeline.lie_apart([access_of(result)], sources):
        return {}
    return {first: [], middle: before, last: [kernel_of(node), *after]}


def join_attention(timeline: Timeline) -> bool:
    """Replace each chain by the op, and return whether there was one."""
    changes: dict[int, list[Kernel]] = {}
    for last, _ in timeline.backward():
        if last not in changes and (chain := _chain(timeline, last)):
            changes |= _replacements(timeline, chain[0], chain[1], last, chain[2])
    if changes:
        timeline.reset(each for i, x in enumerate(timeline.kernels) if x for each in changes.get(i, [x]))
    return bool(changes)
