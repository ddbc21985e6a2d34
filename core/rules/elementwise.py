"""Rules for the elementwise ops."""

from xnpy.core.defaults.elementwise import composed_unary
from xnpy.core.dtypes import ALL, FLOATS, NUMBERS, bool_
from xnpy.core.kinds import (
    BINARY_KINDS,
    BOOL_BINARY_KINDS,
    COMPARE_KINDS,
    INTEGER_UNARY_KINDS,
    UNARY_KINDS,
    BinaryKind,
    CompareKind,
    UnaryKind,
)
from xnpy.core.layout import Layout
from xnpy.core.rules.checks import (
    AnyBackend,
    DTypes,
    Method,
    Rule,
    are_plain,
    one_of,
    separate_or_same,
    strided_separate_or_same,
    strided_target,
    target,
)
from xnpy.core.scalars import as_float, as_int, as_size, wrap
from xnpy.core.storage import Storage

_UNARY_DTYPES = {kind: NUMBERS if kind in INTEGER_UNARY_KINDS else FLOATS for kind in UNARY_KINDS}
_BINARY_DTYPES = {kind: ALL if kind in BOOL_BINARY_KINDS else NUMBERS for kind in BINARY_KINDS}


def _unary_dtypes(op: str, kind: UnaryKind) -> DTypes:
    if type(kind) is not str or kind not in _UNARY_DTYPES:
        one_of(op, "kind", kind, UNARY_KINDS)
    return _UNARY_DTYPES[kind]


def _binary_dtypes(op: str, kind: BinaryKind) -> DTypes:
    if type(kind) is not str or kind not in _BINARY_DTYPES:
        one_of(op, "kind", kind, BINARY_KINDS)
    return _BINARY_DTYPES[kind]


def unary(run: Method) -> Method:
    def checked(
        backend: AnyBackend, dst: Storage, src: Storage, /, *, kind: UnaryKind, count: int, parameter: float = 0.0
    ) -> None:
        if (
            type(parameter) is float
            and are_plain(backend, dst, src, src, count)
            and type(kind) is str
            and kind in backend.unary_kinds
        ):
            run(backend, dst, src, kind=kind, count=count, parameter=parameter)
            return
        count, parameter = as_size("unary", "count", count), as_float("unary", "parameter", parameter)
        dtype = target("unary", "dst", backend, dst, _unary_dtypes("unary", kind), count)
        separate_or_same("unary", "src", backend, src, (dtype,), count, dst)
        if count:
            method = run if kind in backend.unary_kinds else composed_unary
            method(backend, dst, src, kind=kind, count=count, parameter=parameter)

    return checked


def inplace_unary(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, /, *, kind: UnaryKind, count: int, parameter: float = 0.0) -> None:
        op = "inplace_unary"
        count, parameter = as_size(op, "count", count), as_float(op, "parameter", parameter)
        target(op, "dst", backend, dst, _unary_dtypes(op, kind), count)
        if count and kind in backend.unary_kinds:
            run(backend, dst, kind=kind, count=count, parameter=parameter)
        elif count:
            composed_unary(backend, dst, dst, kind=kind, count=count, parameter=parameter)

    return checked


def binary(run: Method) -> Method:
    def checked(
        backend: AnyBackend, dst: Storage, lhs: Storage, rhs: Storage, /, *, kind: BinaryKind, count: int
    ) -> None:
        if are_plain(backend, dst, lhs, rhs, count) and type(kind) is str and kind in _BINARY_DTYPES:
            run(backend, dst, lhs, rhs, kind=kind, count=count)
            return
        count = as_size("binary", "count", count)
        same = (target("binary", "dst", backend, dst, _binary_dtypes("binary", kind), count),)
        separate_or_same("binary", "lhs", backend, lhs, same, count, dst)
        separate_or_same("binary", "rhs", backend, rhs, same, count, dst)
        if count:
            run(backend, dst, lhs, rhs, kind=kind, count=count)

    return checked


def bin_assign(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, kind: BinaryKind, count: int) -> None:
        count = as_size("bin_assign", "count", count)
        dtype = target("bin_assign", "dst", backend, dst, _binary_dtypes("bin_assign", kind), count)
        separate_or_same("bin_assign", "src", backend, src, (dtype,), count, dst)
        if count:
            run(backend, dst, src, kind=kind, count=count)

    return checked


def broadcast_binary(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        lhs: Storage,
        rhs: Storage,
        /,
        *,
        kind: BinaryKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        op = "broadcast_binary"
        same = (strided_target(op, backend, dst, _binary_dtypes(op, kind), dst_layout),)
        strided_separate_or_same(op, "lhs", backend, lhs, same, lhs_layout, dst, dst_layout)
        strided_separate_or_same(op, "rhs", backend, rhs, same, rhs_layout, dst, dst_layout)
        if dst_layout.size:
            run(backend, dst, lhs, rhs, kind=kind, dst_layout=dst_layout, lhs_layout=lhs_layout, rhs_layout=rhs_layout)

    return checked


def scale_add(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, scale: float, add: float, count: int) -> None:
        if type(scale) is type(add) is float and are_plain(backend, dst, src, src, count):
            run(backend, dst, src, scale=scale, add=add, count=count)
            return
        op = "scale_add"
        count = as_size(op, "count", count)
        dtype = target(op, "dst", backend, dst, NUMBERS, count)
        separate_or_same(op, "src", backend, src, (dtype,), count, dst)
        if dtype.is_float:
            scale, add = as_float(op, "scale", scale), as_float(op, "add", add)
        else:
            scale = wrap(as_int(op, f"scale for {dtype}", scale, -(2**63), 2**63), dtype)
            add = wrap(as_int(op, f"add for {dtype}", add, -(2**63), 2**63), dtype)
        if count:
            run(backend, dst, src, scale=scale, add=add, count=count)

    return checked


def compare(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        lhs: Storage,
        rhs: Storage,
        /,
        *,
        kind: CompareKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        one_of("compare", "kind", kind, COMPARE_KINDS)
        strided_target("compare", backend, dst, (bool_,), dst_layout)
        dtype = strided_separate_or_same("compare", "lhs", backend, lhs, ALL, lhs_layout, dst, dst_layout)
        strided_separate_or_same("compare", "rhs", backend, rhs, (dtype,), rhs_layout, dst, dst_layout)
        if dst_layout.size:
            run(backend, dst, lhs, rhs, kind=kind, dst_layout=dst_layout, lhs_layout=lhs_layout, rhs_layout=rhs_layout)

    return checked


def where(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        condition: Storage,
        on_true: Storage,
        on_false: Storage,
        /,
        *,
        dst_layout: Layout,
        condition_layout: Layout,
        true_layout: Layout,
        false_layout: Layout,
    ) -> None:
        same = (strided_target("where", backend, dst, ALL, dst_layout),)
        strided_separate_or_same("where", "condition", backend, condition, (bool_,), condition_layout, dst, dst_layout)
        strided_separate_or_same("where", "on_true", backend, on_true, same, true_layout, dst, dst_layout)
        strided_separate_or_same("where", "on_false", backend, on_false, same, false_layout, dst, dst_layout)
        if dst_layout.size:
            run(
                backend,
                dst,
                condition,
                on_true,
                on_false,
                dst_layout=dst_layout,
                condition_layout=condition_layout,
                true_layout=true_layout,
                false_layout=false_layout,
            )

    return checked


RULES: dict[str, Rule] = {
    rule.__name__: rule
    for rule in (unary, inplace_unary, binary, bin_assign, broadcast_binary, scale_add, compare, where)
}
