"""Reading the same field of several quantized blocks at once, so that one unpacker serves any number of them."""

from collections.abc import Sequence
from typing import Final

from xnpy.kernels.cpu.language import Pointer, Vec, joined, listed
from xnpy.kernels.cpu.language.encodings import ENCODINGS

RUN: Final = 16
"""Codes are read in runs of this many bytes."""


class BlockReader:
    """One block, or a multiple of four that may lie anywhere. No byte outside them is read.

    A number has one lane for each block. A run of bytes is four quarters, and each quarter holds four bytes of the
    first block, then the same four of the second, and so on. That is what a dot product instruction wants: it adds
    bytes in fours, and so gives one lane for each block. With one block, a run is simply its bytes in order.
    """

    def __init__(self, blocks: Sequence[Pointer], block_bytes: int) -> None:
        self._blocks, self._block_bytes = blocks, block_bytes
        self._words: dict[int, tuple[Vec, ...]] = {}

    def run(self, offset: int) -> Vec:
        """The 16 bytes from `offset` on, as uint8."""
        if len(self._blocks) == 1:
            return (self._blocks[0] + offset).read(RUN)
        return joined([word.bitcast("uint8") for word in self._words_from(offset)])

    def byte(self, offset: int) -> Vec:
        """As an int32 from 0 to 255."""
        return (self._field(offset, "uint8") & 255).to("int32")

    def half(self, offset: int) -> Vec:
        """A float16, as a float32."""
        return ENCODINGS["float16"].decode(self._field(offset, "uint16").to("uint16"))

    def bits(self, offset: int) -> Vec:
        """The 16 bits from `offset` on, as a run of masks."""
        count = len(self._blocks)
        places = [(quarter, block, byte) for quarter in range(4) for block in range(count) for byte in range(4)]
        pairs = self._field(offset, "uint16").bitcast("uint8")
        spread = pairs.shuffle([4 * block + quarter // 2 for quarter, block, _ in places])
        return (spread & listed([1 << (quarter % 2 * 4 + byte) for quarter, _, byte in places], "uint8")).differs(0)

    def _field(self, offset: int, dtype: str) -> Vec:
        """uint32 whose low bits are the field. The others are unspecified."""
        if len(self._blocks) == 1:
            return (self._blocks[0] + offset).viewed(dtype).read(1).to("uint32")
        start = min(offset - offset % RUN, self._block_bytes - RUN)
        word, byte = divmod(offset - start, 4)
        return self._words_from(start)[word] >> 8 * byte

    def _words_from(self, offset: int) -> tuple[Vec, ...]:
        """Four uint32 of each block. LLVM drops the steps for those that nobody uses."""
        if offset not in self._words:
            runs = [(block + offset).viewed("uint32").read(4) for block in self._blocks]
            self._words[offset] = _transposed(*(joined(runs[first::4]) for first in range(4)))
        return self._words[offset]


def _transposed(a: Vec, b: Vec, c: Vec, d: Vec) -> tuple[Vec, ...]:
    """Every four lanes of the four vectors are a 4 by 4 matrix."""

    def mixed(x: Vec, y: Vec, picks: Sequence[int]) -> Vec:
        """In each four lanes, 0 to 3 pick from x, and 4 to 7 from y."""
        return x.shuffle([four + pick % 4 + pick // 4 * x.lanes for four in range(0, x.lanes, 4) for pick in picks], y)

    pairs = [(mixed(a, b, picks), mixed(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return tuple(mixed(x, y, picks) for x, y in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7)))
