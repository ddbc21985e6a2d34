"""The code of one generated kernel. There is no end to those, so each is unloaded once nothing refers to it."""

import struct
from collections.abc import Iterable
from typing import Any, Final

from xnpy.backends.cuda.arguments import SLOTS
from xnpy.backends.cuda.compiler import Kernel
from xnpy.backends.cuda.device import Device

_INTEGERS: Final = [struct.Struct(f"{count}q") for count in range(SLOTS)]


class GeneratedKernel:
    """Its one parameter is `varying` slots, and then bytes that are packed beforehand."""

    def __init__(self, kernel: Kernel, varying: int, fixed_bytes: int, shared_bytes: int) -> None:
        self.function: Any = None
        """The handle, once it is loaded."""
        self.kernel, self._shared_bytes = kernel, shared_bytes
        self._fixed_start, self._fixed = 8 * varying, struct.Struct(f"{fixed_bytes}s")

    def pack_into(self, slots: Any, start: int, fixed: bytes, *varying: int) -> None:
        _INTEGERS[len(varying)].pack_into(slots, start, *varying)
        self._fixed.pack_into(slots, start + self._fixed_start, fixed)


def load_together(device: Device, kernels: Iterable[GeneratedKernel]) -> None:
    wanted = {each: each.kernel for each in kernels if each.function is None}
    for each, function in zip(wanted, device.load_for(wanted), strict=True):
        device.allow_shared_memory(function, each._shared_bytes)
        each.function = function
