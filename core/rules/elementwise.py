"""The elementwise ops."""

from xnpy.core.dtypes import ALL, COMPUTABLE, FLOATS, NUMBERS, bool_, uint64
from xnpy.core.kinds import BOOL_BINARY_KINDS, INTEGER_UNARY_KINDS, BinaryKind, UnaryKind
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import are_plain, separate_or_same, strided_separate_or_same, strided_target, target
from xnpy.core.scalars import as_float, as_int, wrap
from xnpy.core.storage import AnyBackend, Storage


def _inplace_unary(op: str, backend: AnyBackend, dst: Storage, kind: UnaryKind, count: int) -> bool:
    target(op, "dst", backend, dst, NUMBERS if kind in INTEGER_UNARY_KINDS else FLOATS, count)
    return count > 0


def _unary(op: str, backend: AnyBackend, dst: Storage, src: Storage, kind: UnaryKind, count: int) -> bool:
    if not are_plain(backend, dst, src, count):
        _inplace_unary(op, backend, dst, kind, count)
        separate_or_same(op, "src", backend, src, (dst.dtype,), count, dst)
    return count > 0


def _binary(op: str, backend: AnyBackend, dst: Storage, lhs: Storage, rhs: Storage, kind: str, count: int) -> bool:
    # `are_plain` for two sources, written out: a call would add 3% to the commonest op.
    if (
        isinstance(dst, Storage)
        and type(dst) is type(lhs) is type(rhs)
        and backend is dst.owner is lhs.owner is rhs.owner
        and (dtype := dst.dtype) is lhs.dtype is rhs.dtype
        and dtype in FLOATS
        and not dst.readonly
        and lhs.length >= count <= rhs.length
        and dst.length >= count > 0
        and abs(lhs.byte_offset - dst.byte_offset) >= count * dtype.itemsize <= abs(rhs.byte_offset - dst.byte_offset)
    ):
        return True
    same = (target(op, "dst", backend, dst, COMPUTABLE if kind in BOOL_BINARY_KINDS else NUMBERS, count),)
    separate_or_same(op, "lhs", backend, lhs, same, count, dst)
    separate_or_same(op, "rhs", backend, rhs, same, count, dst)
    return count > 0


def _bin_assign(op: str, backend: AnyBackend, dst: Storage, src: Storage, kind: BinaryKind, count: int) -> bool:
    dtype = target(op, "dst", backend, dst, COMPUTABLE if kind in BOOL_BINARY_KINDS else NUMBERS, count)
    separate_or_same(op, "src", backend, src, (dtype,), count, dst)
    return count > 0


def _broadcast_binary(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    lhs: Storage,
    rhs: Storage,
    kind: BinaryKind,
    dst_layout: Layout,
    lhs_layout: Layout,
    rhs_layout: Layout,
) -> bool:
    same = (strided_target(op, backend, dst, COMPUTABLE if kind in BOOL_BINARY_KINDS else NUMBERS, dst_layout),)
    strided_separate_or_same(op, "lhs", backend, lhs, same, lhs_layout, dst, dst_layout)
    strided_separate_or_same(op, "rhs", backend, rhs, same, rhs_layout, dst, dst_layout)
    return dst_layout.size > 0


def _scale_add(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, scale: float, add: float, count: int
) -> tuple[float, float] | None:
    if type(scale) is type(add) is float and are_plain(backend, dst, src, count):
        return scale, add
    dtype = target(op, "dst", backend, dst, NUMBERS, count)
    separate_or_same(op, "src", backend, src, (dtype,), count, dst)
    if dtype.is_float:
        scale, add = as_float(op, "scale", scale), as_float(op, "add", add)
    else:
        limit = 2**64 - 1 if dtype is uint64 else 2**63
        scale = wrap(as_int(op, f"scale for {dtype}", scale, -limit, limit), dtype)
        add = wrap(as_int(op, f"add for {dtype}", add, -limit, limit), dtype)
    return (scale, add) if count else None


def _compare(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    lhs: Storage,
    rhs: Storage,
    dst_layout: Layout,
    lhs_layout: Layout,
    rhs_layout: Layout,
) -> bool:
    strided_target(op, backend, dst, (bool_,), dst_layout)
    dtype = strided_separate_or_same(op, "lhs", backend, lhs, COMPUTABLE, lhs_layout, dst, dst_layout)
    strided_separate_or_same(op, "rhs", backend, rhs, (dtype,), rhs_layout, dst, dst_layout)
    return dst_layout.size > 0


def _where(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    condition: Storage,
    on_true: Storage,
    on_false: Storage,
    dst_layout: Layout,
    condition_layout: Layout,
    true_layout: Layout,
    false_layout: Layout,
) -> bool:
    same = (strided_target(op, backend, dst, ALL, dst_layout),)
    strided_separate_or_same(op, "condition", backend, condition, (bool_,), condition_layout, dst, dst_layout)
    strided_separate_or_same(op, "on_true", backend, on_true, same, true_layout, dst, dst_layout)
    strided_separate_or_same(op, "on_false", backend, on_false, same, false_layout, dst, dst_layout)
    return dst_layout.size > 0


def _binary_layouts(dst_layout: Layout, lhs_layout: Layout, rhs_layout: Layout) -> list[Layout]:
    return [dst_layout, lhs_layout, rhs_layout]


def _where_layouts(
    dst_layout: Layout, condition_layout: Layout, true_layout: Layout, false_layout: Layout
) -> list[Layout]:
    return [dst_layout, condition_layout, true_layout, false_layout]


_BY_KIND = {"kind": "unary_kinds"}

OPS = (
    Op("unary", _unary, lambda count: [dense((count,))] * 2, declared_in=_BY_KIND),
    Op("inplace_unary", _inplace_unary, lambda count: [dense((count,))], declared_in=_BY_KIND, hands_to="unary"),
    Op("binary", _binary, lambda count: [dense((count,))] * 3, hands_to="broadcast_binary"),
    Op("bin_assign", _bin_assign, lambda count: [dense((count,))] * 2, hands_to="binary"),
    Op("broadcast_binary", _broadcast_binary, _binary_layouts),
    Op("scale_add", _scale_add, lambda count: [dense((count,))] * 2, converts=("scale", "add")),
    Op("compare", _compare, _binary_layouts),
    Op("where", _where, _where_layouts),
)
