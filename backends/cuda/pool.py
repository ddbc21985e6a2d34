"""A device's memory pool, which is private so that other libraries' settings and figures stay their own."""

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.settings import megabytes, whole_number
from xnpy.core.memory import MemoryStats


class Pool:
    def __init__(self, device: Device) -> None:
        api = driver.module("bindings.driver")
        self._device, self.cache_limit = device, megabytes("XNPY_CUDA_CACHE_MB", 4096)
        self.in_use = whole_number("XNPY_CUDA_POOL", 1) != 0
        """Without the pool every buffer is an allocation of its own, whose bounds a memory checker can see."""
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device.ordinal
        self.handle = device.call("cuMemPoolCreate", properties)
        self._attributes = {
            name: getattr(api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
            for name in ("USED_MEM_CURRENT", "RESERVED_MEM_CURRENT", "USED_MEM_HIGH", "RELEASE_THRESHOLD")
        }
        # Never let the driver trim, and do so in `trim`. Its threshold counts live memory too, so with large weights it
        # would leave nothing cached.
        device.call(
            "cuMemPoolSetAttribute", self.handle, self._attributes["RELEASE_THRESHOLD"], api.cuuint64_t(2**64 - 1)
        )

    def _read(self, name: str) -> int:
        return int(driver.call("cuMemPoolGetAttribute", self.handle, self._attributes[name]))

    def stats(self) -> MemoryStats:
        with self._device.current():
            live, reserved, peak = map(self._read, ("USED_MEM_CURRENT", "RESERVED_MEM_CURRENT", "USED_MEM_HIGH"))
            return MemoryStats(live=live, reserved=reserved, peak=peak)

    def trim(self, cached: int) -> None:
        """Give back all but about `cached` bytes of the freed memory that the GPU is done with. Needs the context."""
        if (reserved := self._read("RESERVED_MEM_CURRENT")) > cached:
            live = self._read("USED_MEM_CURRENT")
            # The driver keeps whole chunks, and at least as much as it is asked to.
            for keep in (live + cached // 2, 0):
                if reserved > live + cached:
                    driver.call("cuMemPoolTrimTo", self.handle, keep)
                    reserved = self._read("RESERVED_MEM_CURRENT")
