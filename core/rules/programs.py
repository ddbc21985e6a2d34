"""The ops that run programs."""

from __future__ import annotations

from collections.abc import Sequence

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.footprints import footprint_of, may_share
from xnpy.core.kinds import STEP_ONLY_KINDS
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.plans import Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.rules.checks import check_layout, clashes, source, target, wrong_buffer_count
from xnpy.core.rules.convolution import FAR_FLUNG
from xnpy.core.storage import AnyBackend, Storage, spans_meet


def _are_plain(backend: AnyBackend, buffers: Sequence[Storage], plan: ProgramPlan | FusedProduct) -> bool:
    """The commonest operands, in one pass: this backend's own, each apart from every destination."""
    if len(buffers) != len(spans := plan._spans) or not spans:
        return False
    written: tuple[tuple[int, int], ...] = ()
    for storage, (dtype, length, low, high, is_written) in zip(buffers, spans):  # noqa: B905 (strict is slow)
        if not isinstance(storage, Storage) or storage.owner is not backend:
            return False
        if storage.dtype is not dtype or storage.length < length:
            return False
        address = storage.byte_offset
        for start, stop in written:
            if start < address + high and address + low < stop:
                return False
        if is_written:
            if storage.readonly:
                return False
            written += ((address + low, address + high),)
    return True


def _interleave(first: Storage, first_layout: Layout, second: Storage, second_layout: Layout) -> bool:
    """Whether two destinations whose spans meet still share no element, such as the two halves of each row."""
    gap, rest = divmod(second.byte_offset - first.byte_offset, first.dtype.itemsize)
    if rest or first.dtype is not second.dtype:
        return False
    return not may_share(footprint_of(first_layout), footprint_of(second_layout, gap))


def _check_buffers(
    op: str,
    backend: AnyBackend,
    buffers: Sequence[Storage],
    plan: ProgramPlan | FusedProduct,
    in_place: tuple[range, range],
) -> None:
    """`in_place` holds the positions of the destinations that may be a source too, and of those sources."""
    layouts: Sequence[Layout] = plan.layouts
    dtypes: Sequence[DType] = plan.dtypes
    if len(buffers) != len(layouts):
        raise wrong_buffer_count(op, len(layouts), len(buffers))
    for i, (storage, dtype, layout) in enumerate(zip(buffers, dtypes, layouts, strict=True)):
        check_layout(op, f"buffer {i}", layout, is_written=i < plan.writes)
        (target if i < plan.writes else source)(op, f"buffer {i}", backend, storage, (dtype,), layout.stop)
        for j, (dst, written) in enumerate(zip(buffers[: min(i, plan.writes)], layouts, strict=False)):
            if spans_meet(dst, written.start, written.stop, storage, layout.start, layout.stop):
                are_of_one_program = i < plan.writes and (i in in_place[0]) == (j in in_place[0])
                if are_of_one_program and _interleave(dst, written, storage, layout):
                    continue
                may_be_same = j in in_place[0] and i in in_place[1] and written.shape == layout.shape
                if not may_be_same or clashes(dst, written, storage, layout):
                    needed = f"apart from buffer {j}" + ", or be that buffer with the same layout" * may_be_same
                    raise ArgumentError(f"{op}: buffer {i} must lie {needed}, got buffers that overlap")


def _run_program(op: str, backend: AnyBackend, buffers: tuple[Storage, ...], plan: ProgramPlan) -> bool:
    if not _are_plain(backend, buffers, plan):
        _check_buffers(op, backend, buffers, plan, (range(plan.writes), range(plan.writes, len(buffers))))
    return 0 not in plan.shape


def _fused_product(op: str, backend: AnyBackend, buffers: tuple[Storage, ...], plan: FusedProduct) -> bool:
    after, count = plan.after, len(buffers)
    if not _are_plain(backend, buffers, plan):
        in_place = range(plan.writes - after.writes, plan.writes), range(count + 1 - len(after.program.sources), count)
        _check_buffers(op, backend, buffers, plan, in_place)
        check_layout(op, "the result", plan.product.dst, is_written=True)
    lhs = plan.operands[0]
    if plan.before:
        _check_lhs(op, lhs, plan.before.layouts[0])
    if lhs.size and 0 not in after.shape:
        return True
    # The product has no terms or no elements, so the programs run by themselves, on sums of 0.
    parts = plan.split(buffers)
    if plan.before:
        backend.run_program(*parts.before, plan=plan.before)
    if 0 not in after.shape:
        zero = backend.cst(plan.dtype, value=0, count=1)
        backend.run_program(*parts.destinations, zero, *parts.sources, plan=after._reading_first(dense(())))
    return False


def _check_lhs(op: str, lhs: Layout, written: Layout) -> None:
    if lhs.size and not written.start <= lhs.start < lhs.stop <= written.stop:
        raise ArgumentError(needs(op, "lhs", f"within the first destination, {written}", lhs))


def _is_declared(backend: AnyBackend, plan: ProgramPlan) -> bool:
    program = plan.program
    return program.kinds <= backend.step_kinds and program.dtypes <= backend.dtypes


def _are_declared(backend: AnyBackend, plan: FusedProduct) -> bool:
    return _is_declared(backend, plan.after) and (not plan.before or _is_declared(backend, plan.before))


def _is_far_flung(plan: FusedProduct) -> bool:
    return not isinstance(plan.product, Gemm) and plan.product._is_far_flung


OPS = (
    Op(
        "run_program",
        _run_program,
        lambda plan: plan.layouts,
        writes=None,
        is_declared=_is_declared,
        visits_host=lambda plan: not plan.program.kinds.isdisjoint(STEP_ONLY_KINDS),
    ),
    Op(
        "fused_product",
        _fused_product,
        lambda plan: plan.layouts,
        writes=None,
        is_declared=_are_declared,
        options={FAR_FLUNG: _is_far_flung},
    ),
)
