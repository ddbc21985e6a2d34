"""Reading the same field of several quantized blocks at once, so that one unpacker serves any number of them."""

from collections.abc import Sequence
from typing import Final

from xnpy.kernels.cpu.language import Pointer, Vec, joined, listed
from xnpy.kernels.cpu.language.encodings import ENCODINGS

RUN: Final = 16
"""Codes are read in runs of this many bytes."""


class Span:
    """The same stretch of bytes in one row, or in a multiple of four rows. No byte outside it is read."""

    def __init__(self, rows: Sequence[Pointer], size: int) -> None:
        self.rows, self._size = rows, size
        self._strips: dict[int, list[Vec]] = {}

    def word(self, offset: int, size: int = 4) -> Vec:
        """A uint32 for each row, whose low `size` bytes are those from `offset` on. The others are unspecified."""
        if len(self.rows) == 1:
            return (self.rows[0] + offset).viewed(f"uint{8 * size}").read(1).to("uint32")
        start, width = self._strip_around(offset)
        if start not in self._strips:
            self._strips[start] = self._read_strip(start, width)
        word, skipped = divmod(offset - start, 4)
        low, found = self._strips[start][word] >> 8 * skipped, 4 - skipped
        return low if found >= size else low | self.word(offset + found, size - found) << 8 * found

    def _strip_around(self, offset: int) -> tuple[int, int]:
        """The start and width of the bytes that are read together. The last strip overlaps the one before."""
        # With AVX-512, loads of 16 bytes would be the bottleneck.
        width = 2 * RUN if len(self.rows) == 16 and self._size >= 2 * RUN else RUN
        start = offset - offset % width
        if self._size - start <= RUN:
            width = RUN
        return min(start, self._size - width), width

    def _read_strip(self, start: int, width: int) -> list[Vec]:
        """Its words in order, each with a lane for every row. LLVM drops the steps for those that nobody uses."""
        strips = [(row + start).viewed("uint32").read(width // 4) for row in self.rows]
        quarters = [joined(strips[first::4]) for first in range(4)]
        words: list[Vec] = []
        for run in range(0, width // 4, 4):
            picks = [row + run + word for row in range(0, quarters[0].lanes, width // 4) for word in range(4)]
            words += _transposed(*(quarter.shuffle(picks) for quarter in quarters))
        return words


class BlockReader:
    """The block that starts `start` bytes into each row of a span.

    A number has one lane for each row. A run of bytes is four quarters, and each quarter holds four bytes of the first
    row, then the same four of the second, and so on. That is what a dot product instruction wants: it adds bytes in
    fours, and so gives one lane for each row. With one row, a run is simply its bytes in order.
    """

    def __init__(self, span: Span, start: int = 0) -> None:
        self._span, self._start = span, start

    def run(self, offset: int) -> Vec:
        """The 16 bytes from `offset` on, as uint8."""
        rows, first = self._span.rows, self._start + offset
        if len(rows) == 1:
            return (rows[0] + first).read(RUN)
        return joined([self._span.word(first + word).bitcast("uint8") for word in range(0, RUN, 4)])

    def byte(self, offset: int) -> Vec:
        """As an int32 from 0 to 255."""
        return (self._span.word(self._start + offset, 1) & 255).to("int32")

    def half(self, offset: int) -> Vec:
        """A float16, as a float32."""
        return ENCODINGS["float16"].decode(self._span.word(self._start + offset, 2).to("uint16"))

    def bits(self, offset: int) -> Vec:
        """The 16 bits from `offset` on, as a run of masks."""
        rows = range(len(self._span.rows))
        places = [(quarter, row, byte) for quarter in range(4) for row in rows for byte in range(4)]
        pairs = self._span.word(self._start + offset, 2).bitcast("uint8")
        spread = pairs.shuffle([4 * row + quarter // 2 for quarter, row, _ in places])
        return (spread & listed([1 << (quarter % 2 * 4 + byte) for quarter, _, byte in places], "uint8")).differs(0)


def _transposed(a: Vec, b: Vec, c: Vec, d: Vec) -> tuple[Vec, ...]:
    """Every four lanes of the four vectors are a 4 by 4 matrix."""

    def mixed(x: Vec, y: Vec, picks: Sequence[int]) -> Vec:
        """In each four lanes, 0 to 3 pick from x, and 4 to 7 from y."""
        return x.shuffle([four + pick % 4 + pick // 4 * x.lanes for four in range(0, x.lanes, 4) for pick in picks], y)

    pairs = [(mixed(a, b, picks), mixed(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return tuple(mixed(x, y, picks) for x, y in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7)))
