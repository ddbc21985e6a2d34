"""The protocol's abstract members, each as one call to the device."""

import threading
from typing import Final, final

import numpy as np
from typing_extensions import override

from xnpy.plugin import (
    UNARY_KINDS,
    ArgReduceKind,
    Array,
    BinaryKind,
    CompareKind,
    DType,
    Gemm,
    Layout,
    ReduceKind,
    Scalar,
    UnaryKind,
    bad_id,
    cast,
    coalesce,
)
from xnpy_opencl.device import KINDS, Argument, Device, OpenClStorage, usable_devices
from xnpy_opencl.programs import ProgramOp

_EVERY_DEVICE_DTYPES: Final = frozenset({
    DType.bool, DType.int8, DType.uint8, DType.int32, DType.uint32, DType.int64, DType.float8_e4m3fn, DType.float16,
    DType.bfloat16, DType.float32,
})  # fmt: skip
_INDEXING_OPS: Final = ("gather", "scatter_set")
_FAULT_FIELDS: Final = 4
"""Whether there was a bad id, then its op, its value and its axis' size, as in indexing.cl."""


class _Faults(threading.local):
    """Where the calling thread's kernels report a bad id."""

    record: OpenClStorage | None = None
    """The buffer that kernels write to. It is reused until it holds a bad id, so that a replay allocates none."""
    is_unread: bool = False
    """Whether the thread has queued ids since it last waited."""


# Instances with one name accept each other's storage, so they share a context, a queue and its pending errors.
_shared: Final[dict[int, tuple[Device, _Faults]]] = {}


@final
class OpenClBackend(ProgramOp):
    """OpenCL device number `ordinal`, counted across all platforms."""

    unary_kinds = frozenset(kind for kind in UNARY_KINDS if kind in KINDS["unary"])

    def __init__(self, ordinal: int = 0) -> None:
        self._ordinal = ordinal
        self._device, self._faults = _shared.get(ordinal) or _shared.setdefault(ordinal, (Device(ordinal), _Faults()))
        self.dtypes = _EVERY_DEVICE_DTYPES | ({DType.float64} if self._device.has_float64 else set())

    @property
    @override
    def name(self) -> str:
        return f"opencl:{self._ordinal}"

    @property
    @override
    def description(self) -> str:
        return f"{self._device.hardware.name} ({self._device.hardware.platform.name})"

    @classmethod
    @override
    def is_available(cls) -> bool:
        return bool(usable_devices())

    @override
    def synchronize(self) -> None:
        self._device.finish()
        faults = self._faults
        if faults.is_unread and faults.record is not None:
            faults.is_unread = False
            raised, op, value, dim = self._device.read(faults.record).tolist()
            if raised:
                faults.record = None
                raise bad_id(_INDEXING_OPS[op], value, dim)

    @override
    def alloc_uninit(self, dtype: DType, /, *, count: int) -> OpenClStorage:
        return OpenClStorage(self, dtype, count, self._device.allocate(count * dtype.itemsize), 0)

    @override
    def slice(self, storage: OpenClStorage, /, *, offset: int, count: int) -> OpenClStorage:
        byte_offset = storage.byte_offset + offset * storage.dtype.itemsize
        return OpenClStorage(self, storage.dtype, count, storage.buffer, byte_offset)

    @override
    def upload(self, dst: OpenClStorage, array: Array, /) -> None:
        self._device.write(dst, array)

    @override
    def to_numpy(self, src: OpenClStorage, /) -> Array:
        self.synchronize()
        return self._device.read(src)

    @override
    def fill(self, dst: OpenClStorage, /, *, value: Scalar, count: int) -> None:
        self._device.fill(dst, np.array([value], dst.dtype.numpy), count)

    @override
    def to_dtype(self, dst: OpenClStorage, src: OpenClStorage, /, *, count: int) -> None:
        self._device.launch("to_dtype", src.dtype, count, dst, src, dst.dtype.name)

    @override
    def unary(
        self, dst: OpenClStorage, src: OpenClStorage, /, *, kind: UnaryKind, count: int, parameter: float = 0.0
    ) -> None:
        exponent = cast(np.array(parameter), src.dtype.compute).tobytes()
        self._device.launch("unary", src.dtype, count, dst, src, kind, exponent)

    @override
    def broadcast_binary(
        self,
        dst: OpenClStorage,
        lhs: OpenClStorage,
        rhs: OpenClStorage,
        /,
        *,
        kind: BinaryKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        layouts = coalesce(dst_layout, lhs_layout, rhs_layout)
        self._device.launch("broadcast_binary", lhs.dtype, dst_layout.size, dst, lhs, rhs, *layouts, kind)

    @override
    def compare(
        self,
        dst: OpenClStorage,
        lhs: OpenClStorage,
        rhs: OpenClStorage,
        /,
        *,
        kind: CompareKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        layouts = coalesce(dst_layout, lhs_layout, rhs_layout)
        self._device.launch("compare", lhs.dtype, dst_layout.size, dst, lhs, rhs, *layouts, kind)

    @override
    def where(
        self,
        dst: OpenClStorage,
        condition: OpenClStorage,
        on_true: OpenClStorage,
        on_false: OpenClStorage,
        /,
        *,
        dst_layout: Layout,
        condition_layout: Layout,
        true_layout: Layout,
        false_layout: Layout,
    ) -> None:
        layouts = coalesce(dst_layout, condition_layout, true_layout, false_layout)
        self._device.launch("where", dst.dtype, dst_layout.size, dst, condition, on_true, on_false, *layouts)

    @override
    def copy_strided(
        self, dst: OpenClStorage, src: OpenClStorage, /, *, dst_layout: Layout, src_layout: Layout
    ) -> None:
        self._device.launch("copy_strided", dst.dtype, dst_layout.size, dst, src, *coalesce(dst_layout, src_layout))

    @override
    def gather(
        self,
        dst: OpenClStorage,
        src: OpenClStorage,
        ids: OpenClStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        self._launch_with_ids(
            "gather", dst.dtype, outer * id_count * inner, dst, src, ids, ids.dtype.name, dim, inner, id_count
        )

    @override
    def scatter_set(
        self,
        dst: OpenClStorage,
        src: OpenClStorage,
        ids: OpenClStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        self._launch_with_ids(
            "scatter_set", dst.dtype, outer * inner, dst, src, ids, ids.dtype.name, dim, inner, id_count
        )

    def _launch_with_ids(self, op: str, dtype: DType, count: int, *arguments: Argument) -> None:
        if self._faults.record is None:
            self._faults.record = self.cst(DType.int64, value=0, count=_FAULT_FIELDS)
        self._faults.is_unread = True
        self._device.launch(op, dtype, count, *arguments, self._faults.record, _INDEXING_OPS.index(op))

    @override
    def gemm(self, dst: OpenClStorage, lhs: OpenClStorage, rhs: OpenClStorage, /, *, plan: Gemm) -> None:
        self._device.launch("gemm", dst.dtype, plan.dst.size, dst, lhs, rhs, plan.dst, plan.lhs, plan.rhs)

    @override
    def reduce(
        self, dst: OpenClStorage, src: OpenClStorage, /, *, kind: ReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        if kind == "sum":
            self._device.launch("reduce_sum", src.dtype, outer * inner, dst, src, dim, inner)
        else:
            self._device.launch("reduce_extreme", src.dtype, outer * inner, dst, src, dim, inner, kind)

    @override
    def arg_reduce(
        self, dst: OpenClStorage, src: OpenClStorage, /, *, kind: ArgReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        self._device.launch("arg_reduce", src.dtype, outer * inner, dst, src, dim, inner, kind)
