"""How a kernel reports a bad id: in a small record of mapped host memory that belongs to the calling thread."""

import collections
import ctypes
import threading
import weakref
from typing import Final

from xnpy.backends.cuda.device import Device
from xnpy.core.rules import OPS

_CHECKED: Final = [(name, argument) for name, op in OPS.items() for argument in op.checks_on_device]
OP_CODES: Final = {op: code for code, (op, _) in reversed([*enumerate(_CHECKED, 1)])}
"""The code that a kernel reports for the first argument in an op's `checks_on_device`. The others count on from it."""

FAULT_FIELDS: Final = 5
_Record: Final = ctypes.c_int64 * FAULT_FIELDS
MAPPED: Final = 2


class _Claim:
    """A thread's hold on a record, which ends with the thread."""

    def __init__(self, address: int) -> None:
        self.address, self.record = address, _Record.from_address(address)
        self.record[0] = 0


class Faults:
    """One for each device. Records are reused, never freed: a kernel may outlive the thread that launched it."""

    def __init__(self, device: Device) -> None:
        self._device, self._local = device, threading.local()
        self._abandoned: collections.deque[int] = collections.deque()

    def address(self) -> int:
        """Where this thread's kernels report."""
        claim: _Claim | None = getattr(self._local, "claim", None)
        if claim is None:
            try:
                address = self._abandoned.pop()
                self._device.wait_for_all_streams()
            except IndexError:
                address = int(self._device.call("cuMemHostAlloc", ctypes.sizeof(_Record), MAPPED))
            claim = self._local.claim = _Claim(address)
            weakref.finalize(claim, self._abandoned.append, address)
        return claim.address

    def raise_pending(self) -> None:
        """Call this after waiting for the stream."""
        claim: _Claim | None = getattr(self._local, "claim", None)
        if claim and claim.record[0]:
            # The kernel may be on another stream, and still writing.
            self._device.wait_for_all_streams()
            code, value, low, high, is_unsigned = claim.record
            claim.record[0] = 0
            op, argument = _CHECKED[code - 1]
            raise OPS[op].error_for(op, argument, value % 2**64 if is_unsigned else value, low, high)
