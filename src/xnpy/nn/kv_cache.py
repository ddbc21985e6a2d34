"""The keys and values that a decoder has seen."""

import weakref
from typing import Generic, final

from xnpy.core.errors import ArgumentError, CaptureError, needs
from xnpy.core.graph.current import current_capture
from xnpy.core.scalars import as_int, as_size
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.creation import empty
from xnpy.tensor.manipulation import narrow


@final
class KVCache(Generic[S]):
    """The keys and values that one attention layer has seen, for up to `capacity` steps.

    It takes its shape, dtype and device from the first `append`. Its length is a Python value, which a replay cannot
    advance: with `xnpy.compile` or `xnpy.capture`, use `StaticCache`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = as_size("KVCache", "capacity", capacity)
        self._length = 0
        self._buffers: list[Tensor[S]] = []
        capturing = current_capture()
        self._made_in = weakref.WeakSet([capturing]) if capturing else ()

    @property
    def length(self) -> int:
        """How many steps it holds, which is also the position of the next one."""
        return self._length

    def _refuse_capture(self, op: str) -> None:
        if (capturing := current_capture()) and capturing not in self._made_in:
            raise CaptureError(
                f"{op}: a capture would freeze the cache's length; keep it in a tensor, as nn.StaticCache and "
                "nn.rope_and_cache do"
            )

    def append(self, k: Tensor[S], v: Tensor[S]) -> tuple[Tensor[S], Tensor[S]]:
        """Store keys and values of shape `(batch, heads, steps, head_dim)`, and return views of all that it holds."""
        op = "KVCache.append"
        self._refuse_capture(op)
        arguments.tensor(op, "k", k)
        arguments.beside(op, "v", v, k)
        if k.ndim != 4 or v.shape[:-1] != k.shape[:-1]:
            raise ArgumentError(
                needs(op, "k and v", "of shape (batch, heads, steps, head_dim)", f"{k.shape} and {v.shape}")
            )
        steps = k.shape[2]
        if self._length + steps > self.capacity:
            raise ArgumentError(
                needs(op, "k", f"at most {self.capacity - self._length} steps, which is the room left", steps)
            )
        if not self._buffers:
            self._buffers = [
                empty((*x.shape[:2], self.capacity, x.shape[3]), dtype=x.dtype, device=x.device) for x in (k, v)
            ]
        for name, buffer, new in zip("kv", self._buffers, (k, v), strict=True):
            slot = narrow(buffer, 2, self._length, steps)
            arguments.shaped(op, name, new, slot.shape)
            slot[...] = new
        self._length += steps
        return narrow(self._buffers[0], 2, 0, self._length), narrow(self._buffers[1], 2, 0, self._length)

    def truncate(self, length: int = 0) -> None:
        """Forget every step from `length` on, by default all. `length` is at most the number that it holds."""
        self._refuse_capture("KVCache.truncate")
        self._length = as_int("KVCache.truncate", "length", length, 0, self._length)
