"""The checks that the rules are made of. They run on every call, so the commonest begin with a quick way out."""

from __future__ import annotations

from typing import TypeAlias

from xnpy.core.dtypes import ALL, FLOATS, DType, describe
from xnpy.core.errors import ArgumentError, DeviceMismatchError, DTypeError, needs
from xnpy.core.layout import Layout, Shape, coalesce, overlaps_itself
from xnpy.core.storage import AnyBackend, Storage, same_device, spans_meet

DTypes: TypeAlias = frozenset[DType] | tuple[DType, ...]


def are_plain(backend: AnyBackend, dst: Storage, src: Storage, count: int) -> bool:
    """The commonest operands of all, in one step: `count` floats of this backend, and a dst that lies apart."""
    return (
        isinstance(dst, Storage)
        and type(dst) is type(src)
        and backend is dst.owner is src.owner
        and (dtype := dst.dtype) is src.dtype
        and dtype in FLOATS
        and not dst.readonly
        and dst.length >= count <= src.length
        and abs(src.byte_offset - dst.byte_offset) >= count * dtype.itemsize > 0
    )


def source(op: str, name: str, backend: AnyBackend, storage: Storage, dtypes: DTypes, count: int) -> DType:
    """Check a buffer of which `count` elements are read, and return its dtype."""
    if not isinstance(storage, Storage):
        raise DTypeError(needs(op, name, "a Storage", type(storage).__name__))
    if storage.owner is not backend:
        if not same_device(storage.owner, backend):
            raise DeviceMismatchError(needs(op, name, f"on {backend!r}", f"a buffer on {storage.owner!r}"))
        backend.adopt(storage)
    if storage.dtype not in dtypes:
        raise DTypeError(needs(op, name, describe(dtypes), storage.dtype))
    if storage.length < count:
        raise ArgumentError(needs(op, name, f"at least {count} elements long", storage.length))
    return storage.dtype


def target(op: str, name: str, backend: AnyBackend, storage: Storage, dtypes: DTypes, count: int) -> DType:
    """Check a buffer of which `count` elements are written, and return its dtype."""
    if isinstance(storage, Storage) and storage.owner is backend and storage.length >= count:
        dtype = storage.dtype
        if dtype in dtypes and not storage.readonly:
            return dtype
    dtype = source(op, name, backend, storage, dtypes, count)
    if storage.readonly:
        raise ArgumentError(needs(op, name, "writable", "a read-only buffer"))
    return dtype


def separate(
    op: str, name: str, backend: AnyBackend, storage: Storage, dtypes: DTypes, count: int, dst: Storage, written: int
) -> DType:
    """Check a dense source that must not meet the `written` elements of dst."""
    if isinstance(storage, Storage) and storage.owner is backend and storage.length >= count:
        dtype, gap = storage.dtype, storage.byte_offset - dst.byte_offset
        if dtype in dtypes and not -count * dtype.itemsize < gap < written * dst.dtype.itemsize:
            return dtype
    dtype = source(op, name, backend, storage, dtypes, count)
    if spans_meet(dst, 0, written, storage, 0, count):
        raise _overlap(op, name)
    return dtype


def separate_or_same(
    op: str, name: str, backend: AnyBackend, storage: Storage, dtypes: DTypes, count: int, dst: Storage
) -> None:
    """Check a dense source of an elementwise or row op, which may be dst itself."""
    if isinstance(storage, Storage) and storage.owner is backend and storage.length >= count:
        dtype = storage.dtype
        if dtype is dst.dtype and dtype in dtypes:
            gap = abs(storage.byte_offset - dst.byte_offset)
            if not gap or gap >= count * dtype.itemsize:
                return
    dtype = source(op, name, backend, storage, dtypes, count)
    if (storage.byte_offset != dst.byte_offset or dtype is not dst.dtype) and spans_meet(
        dst, 0, count, storage, 0, count
    ):
        raise _overlap(op, name, ", or be dst itself")


def strided_target(op: str, backend: AnyBackend, dst: Storage, dtypes: DTypes, layout: Layout) -> DType:
    """Check a destination that is written through a layout."""
    if layout.start < 0:
        raise _before_the_buffer(op, "dst", layout)
    dtype = target(op, "dst", backend, dst, dtypes, layout.stop)
    if not layout.is_contiguous and overlaps_itself(layout):
        raise _shared_positions(op, "dst", layout)
    return dtype


def _lies_apart(
    backend: AnyBackend, storage: Storage, dtypes: DTypes, layout: Layout, dst: Storage, dst_layout: Layout
) -> bool:
    """Whether a strided source is fine, and this backend's own, with no part of dst's span in its own."""
    if not isinstance(storage, Storage) or storage.owner is not backend or storage.dtype not in dtypes:
        return False
    gap, size = storage.byte_offset - dst.byte_offset, storage.dtype.itemsize
    is_apart = gap >= dst_layout.stop * dst.dtype.itemsize or gap + layout.stop * size <= 0
    return is_apart and layout.start >= 0 and layout.stop <= storage.length


def strided_separate(
    op: str,
    name: str,
    backend: AnyBackend,
    storage: Storage,
    dtypes: DTypes,
    layout: Layout,
    dst: Storage,
    dst_layout: Layout,
) -> DType:
    """Check a strided source whose span must not meet dst's."""
    if _lies_apart(backend, storage, dtypes, layout, dst, dst_layout):
        return storage.dtype
    if layout.start < 0:
        raise _before_the_buffer(op, name, layout)
    dtype = source(op, name, backend, storage, dtypes, layout.stop)
    if spans_meet(dst, dst_layout.start, dst_layout.stop, storage, layout.start, layout.stop):
        raise _overlap(op, name)
    return dtype


def strided_separate_or_same(
    op: str,
    name: str,
    backend: AnyBackend,
    storage: Storage,
    dtypes: DTypes,
    layout: Layout,
    dst: Storage,
    dst_layout: Layout,
) -> DType:
    """Check a strided source of an elementwise op: it has dst's shape, and may be dst itself."""
    if layout.shape == dst_layout.shape and _lies_apart(backend, storage, dtypes, layout, dst, dst_layout):
        return storage.dtype
    if layout.start < 0:
        raise _before_the_buffer(op, name, layout)
    if layout.shape != dst_layout.shape:
        raise ArgumentError(needs(op, f"{name}'s layout", f"of dst's shape {dst_layout.shape}", layout.shape))
    dtype = source(op, name, backend, storage, dtypes, layout.stop)
    if clashes(dst, dst_layout, storage, layout):
        raise _overlap(op, name, ", or be dst itself with the same layout")
    return dtype


def check_layout(op: str, name: str, layout: Layout, *, is_written: bool) -> None:
    """Check a layout without its buffer."""
    if layout.start < 0:
        raise _before_the_buffer(op, name, layout)
    if is_written and overlaps_itself(layout):
        raise _shared_positions(op, name, layout)


def clashes(dst: Storage, dst_layout: Layout, src: Storage, src_layout: Layout) -> bool:
    """Whether the spans of two operands of one shape meet, other than by naming the very same elements."""
    if not spans_meet(dst, dst_layout.start, dst_layout.stop, src, src_layout.start, src_layout.stop):
        return False
    gap = src.byte_offset - dst.byte_offset + (src_layout.offset - dst_layout.offset) * dst.dtype.itemsize
    written, read = coalesce(dst_layout, src_layout)
    return gap != 0 or src.dtype is not dst.dtype or written.strides != read.strides


def known_dtype(op: str, dtype: DType, dtypes: DTypes = ALL) -> DType:
    if type(dtype) is not DType:
        raise DTypeError(needs(op, "dtype", "a DType such as xnpy.float32", repr(dtype)))
    if dtype not in dtypes:
        raise DTypeError(needs(op, "dtype", describe(dtypes), dtype))
    return dtype


def one_of(op: str, name: str, value: str, choices: tuple[str, ...]) -> None:
    """Check a kind or a format."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(needs(op, name, f"one of {', '.join(choices)}", repr(value)))


def not_empty(op: str, name: str, shape: Shape) -> None:
    """Refuse to take a result from no elements."""
    if 0 in shape:
        raise ArgumentError(needs(op, name, "at least 1", shape[0] if len(shape) == 1 else shape))


def wrong_buffer_count(op: str, wanted: int, got: int) -> DTypeError:
    """The error of an op whose plan says how many buffers it takes."""
    return DTypeError(needs(op, "the buffers", f"{wanted} in number, as in the plan", got))


def _shared_positions(op: str, name: str, layout: Layout) -> ArgumentError:
    return ArgumentError(needs(op, f"{name}'s layout", "one that gives each element its own position", layout))


def _before_the_buffer(op: str, name: str, layout: Layout) -> ArgumentError:
    return ArgumentError(needs(op, f"{name}'s layout", "within the buffer", f"{layout}, down to {layout.start}"))


def _overlap(op: str, name: str, alternative: str = "") -> ArgumentError:
    return ArgumentError(f"{op}: {name} must lie apart from dst{alternative}, got buffers that overlap")
