"""Buffers that more than one stream uses: another instance's, or another library's."""

from typing_extensions import override

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.graphs import RecordingStream
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.order import LEGACY_STREAM
from xnpy.core.dlpack_codes import CUDA, NO_WAIT, UNKNOWN_STREAM
from xnpy.core.dtypes import DType
from xnpy.core.errors import DriverError, ExchangeError


class SharingOps(CudaOps):
    @property
    @override
    def dlpack_device(self) -> tuple[int, int]:
        return CUDA, self._stream.device.ordinal

    @property
    @override
    def dlpack_stream(self) -> int:
        return int(self._stream.ready())

    @override
    def adopt(self, storage: CudaStorage, /) -> None:
        ours, theirs = self._stream, getattr(storage.owner, "_stream", self._stream)
        if ours is not theirs and not isinstance(ours, RecordingStream):
            ours.take_turn(theirs)
            if storage._keeper:
                storage._keeper.share()

    @override
    def lend(self, storage: CudaStorage, /, *, stream: int | None) -> int:
        self._stream.backlog.flush()
        if storage._keeper:
            storage._keeper.share()
        if stream != NO_WAIT:
            self._stream.order(self.dlpack_stream, stream or LEGACY_STREAM)
        return storage.byte_offset

    @override
    def borrow(self, dtype: DType, /, *, address: int, count: int, keeper: object, stream: int | None) -> CudaStorage:
        ours = self._stream
        # A producer that is being captured has just drawn our stream into its graph.
        ours.refuse_capture()
        if count and self._ordinal_of(address) != ours.device.ordinal:
            raise ExchangeError(f"from_dlpack: the memory is not on {self.name}; pass its device")
        if stream == UNKNOWN_STREAM:
            ours.device.wait_for_all_streams()
        elif stream is not None:
            ours.order(stream, self.dlpack_stream)
        return CudaStorage(self, dtype, count, address, ours.borrow(keeper, count * dtype.itemsize))

    def _ordinal_of(self, address: int) -> int | None:
        attribute = driver.module("bindings.driver").CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            return int(self._stream.device.call("cuPointerGetAttribute", attribute, address))
        except DriverError:
            self.synchronize()
            return None
