"""A cache of keys and values that a recording can advance."""

from typing import Generic, final

from xnpy.core.dtypes import INTEGERS, int64, uint64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.scalars import INT64_MAX, as_size
from xnpy.core.storage import S
from xnpy.nn.fused import rope_and_cache
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.casts import astype
from xnpy.tensor.creation import arange, zeros
from xnpy.tensor.elementwise import maximum, minimum, where
from xnpy.tensor.indexing import scatter_set, take


def _as_int64(integers: Tensor[S]) -> Tensor[S]:
    """A uint64 beyond that range stays too large, where a plain cast would make it negative."""
    return astype(minimum(integers, INT64_MAX) if integers.dtype is uint64 else integers, int64, copy=False)


@final
class StaticCache(Generic[S]):
    """The keys and values that one attention layer has seen, for up to `capacity` steps, in a form that replays.

    It takes its shape, dtype and device from the first keys. Its lengths are on the device and its buffers never move,
    so one recording of `xnpy.compile` serves every step. Steps that do not fit a row of the batch raise
    `IndexRangeError` by the next read-back, and leave that row as it was.

    A call that gets a new cache runs uncompiled, as it allocates the buffers. So keep one, and `truncate` it for each
    request.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = as_size("StaticCache", "capacity", capacity)
        self._held: tuple[Tensor[S], Tensor[S], Tensor[S]] | None = None
        """The keys, the values and the lengths."""

    @property
    def lengths(self) -> Tensor[S] | int:
        """How many steps each row holds, as an int64 copy of shape `(batch,)`, or 0 until the first keys come.

        That is also the `pos` of the next step.
        """
        return 0 if self._held is None else self._held[2].copy()

    def _room_for(self, op: str, k: Tensor[S], v: Tensor[S]) -> tuple[Tensor[S], Tensor[S], Tensor[S]]:
        arguments.tensor(op, "k", k)
        arguments.beside(op, "v", v, k)
        if k.ndim != 4 or v.shape[:-1] != k.shape[:-1] or k.shape[2] > self.capacity:
            needed = f"of shape (batch, heads, steps, head_dim), with at most {self.capacity} steps"
            raise ArgumentError(needs(op, "k and v", needed, f"{k.shape} and {v.shape}"))
        if self._held is None:
            keys, values = (
                zeros((*x.shape[:2], self.capacity, x.shape[3]), dtype=x.dtype, device=x.device) for x in (k, v)
            )
            self._held = keys, values, zeros(k.shape[0], dtype=int64, device=k.device)
        for name, new, buffer in zip("kv", (k, v), self._held, strict=False):
            arguments.beside(op, name, new, buffer)
            arguments.shaped(op, name, new, (*buffer.shape[:2], k.shape[2], buffer.shape[3]))
        return self._held

    def _advance(self, lengths: Tensor[S], steps: int) -> Tensor[S]:
        kv_len = where(lengths <= self.capacity - steps, lengths + steps, lengths)
        lengths[...] = kv_len
        return kv_len

    def append(self, k: Tensor[S], v: Tensor[S]) -> tuple[Tensor[S], Tensor[S], Tensor[S]]:
        """Store keys and values of shape `(batch, heads, steps, head_dim)`, and return `(keys, values, kv_len)`.

        Those are the whole buffers and how many steps of each row are in use, as `attention` takes them.
        """
        keys, values, lengths = self._room_for("StaticCache.append", k, v)
        steps, starts = k.shape[2], lengths[:, None, None, None]
        # In a row with too little room, every step gets a place past the end, so that none of them is written.
        places = starts + where(starts <= self.capacity - steps, arange(steps, device=k.device)[:, None], steps - 1)
        scatter_set(keys, places, k, axis=2)
        scatter_set(values, places, v, axis=2)
        return keys, values, self._advance(lengths, steps)

    def rope_and_append(
        self, q: Tensor[S], k: Tensor[S], v: Tensor[S], cos: Tensor[S], sin: Tensor[S], *, interleaved: bool = False
    ) -> tuple[Tensor[S], Tensor[S], Tensor[S], Tensor[S]]:
        """Rotate `q` and `k` as `rope` does at the positions `lengths`, and `append` that `k` and `v`, in one pass.

        It returns `(q, keys, values, kv_len)`: the rotated `q`, and then what `append` returns.
        """
        keys, values, lengths = self._room_for("StaticCache.rope_and_append", k, v)
        q = rope_and_cache(q, k, v, cos, sin, keys, values, pos=lengths, interleaved=interleaved)
        return q, keys, values, self._advance(lengths, k.shape[2])

    def reorder(self, ids: Tensor[S]) -> None:
        """Make row `i` what row `ids[i]` was, as beam search needs.

        The buffers move only if the number of rows changes.
        """
        op = "StaticCache.reorder"
        arguments.tensor(op, "ids", ids, INTEGERS)
        if ids.ndim != 1:
            raise ArgumentError(needs(op, "ids", "of shape (batch,)", ids.shape))
        if self._held is None:
            return
        rows, batch = _as_int64(ids), self._held[2].shape[0]
        if ids.shape[0] != batch:
            keys, values, lengths = (take(x, ids, axis=0) for x in self._held)
            self._held = keys, values, lengths
            return
        # The lookup in `own` reports a bad id, and gives any value for it. So that row is made to name itself.
        own = arange(batch, device=ids.device)
        rows = where((rows >= -batch) & (rows < batch), take(own, ids, axis=0), own)
        for x in self._held:
            x[...] = take(x, rows, axis=0)

    def truncate(self, length: int | Tensor[S] = 0) -> None:
        """Forget every step from `length` on: one number, or one for each row. Shorter rows stay as they are."""
        op = "StaticCache.truncate"
        if isinstance(length, Tensor):
            arguments.tensor(op, "length", length, INTEGERS)
        limit = maximum(_as_int64(length), 0) if isinstance(length, Tensor) else as_size(op, "length", length)
        if self._held is not None:
            self._held[2][...] = minimum(self._held[2], limit)
