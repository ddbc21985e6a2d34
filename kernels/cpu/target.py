"""A processor that kernels are compiled for, and the sizes that the kernels and their callers agree on."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Final

LANES: Final = 16

LINE_BYTES: Final = 64

SCRATCH_BYTES: Final = 2 << 20
"""Each thread's own memory, which a kernel may use as it likes."""

CHUNKS_PER_THREAD: Final = 4
"""The most chunks of a job for each thread. With several, the others can make up for a thread that is held up."""

# The thread pool's int64 state ends with a claim for each chunk. Those of one thread fill a cache line.
FIRST_CLAIM: Final = 64
CLAIM_WORDS: Final = LINE_BYTES // 8 // CHUNKS_PER_THREAD

# A product is cut into tiles whose float32 operands fit in a core's L2 cache together.
TILE_ROWS: Final = 192
TILE_COLUMNS: Final = 256
TILE_DEPTH: Final = 256
SUMS_PITCH: Final = TILE_COLUMNS + LANES
"""Padded, or rows a power of two apart would share cache sets."""
TILE_SUMS: Final = TILE_ROWS * SUMS_PITCH
"""A tile's sums begin the scratch memory, and take this many elements at most."""
QUERY_TILE: Final = TILE_ROWS // 2

# A quantized product rounds its activations to int8 in blocks, each stored with a scale and two sums.
ROUNDED_BLOCK: Final = 32
ROUNDED_BYTES: Final = ROUNDED_BLOCK + 12
PANEL_VECTORS: Final = 2
"""How many vectors of a quantized weight's rows are unpacked together."""

MOST_REACH: Final = 304
"""How far apart a convolution's taps may read one copy of their input, if a tile's copies are to fit in scratch."""

DIRECT_COLUMNS: Final = 4 * LANES
"""How many positions a convolution with few outputs sums at a time."""

MOST_PADDED: Final = 2816
"""The most positions in a padded band of lines whose channels a depthwise convolution takes side by side."""

STRIP_COLUMNS: Final = 1024
"""The most columns whose running results a kernel keeps in scratch while it walks down the rows."""

IN_SCRATCH: Final = -1
"""In a table of calls on a tile (`walks`), the base of an operand that lies in the thread's scratch memory."""


class Extent(IntEnum):
    """In such a table, how many rows or columns a call covers: one, or as many as the tile is high or wide."""

    ONE = 0
    HEIGHT = 1
    WIDTH = 2


@dataclass(frozen=True)
class Target:
    architecture: str
    """Such as "x86-64" or "arm64"."""
    cpu: str
    """LLVM's name for the processor, or for a level of them."""
    features: tuple[str, ...] = ()
    """The optional instruction sets that the code may use."""
    missing: tuple[str, ...] = ()
    """Those that it must not use even if `cpu` usually has them, as in a virtual machine that hides some."""

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def panel_columns(self) -> int:
        """Two registers of float32, so that each element of a product's other operand serves two multiplications."""
        return 2 * LANES if self.has("avx512f") else LANES

    @property
    def panel_rows(self) -> int:
        """The rows of a product's sums that fill the vector registers."""
        return 12 if self.has("avx512f") else 6

    @property
    def dot_lanes(self) -> int:
        """The int32 sums in the widest register that can multiply bytes."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def has_vnni(self) -> bool:
        """Whether one x86 instruction adds products of bytes to such sums."""
        return self.has("avx512vnni" if self.dot_lanes == 16 else "avxvnni")

    @property
    def has_byte_dots(self) -> bool:
        """`has_vnni`, or its counterpart on Arm."""
        return self.has_vnni or self.has("dotprod")

    @property
    def has_fast_pair_products(self) -> bool:
        """Whether one instruction adds two bfloat16 products in the time of one float32's. Intel's takes longer."""
        return self.has("avx512bf16") and self.cpu.startswith("znver")

    @property
    def dot_streams(self) -> int:
        """Along how many runs of memory a quantized weight is read. AMD's Zen is fastest with one, Intel with four."""
        return 1 if self.cpu.startswith("znver") else 4

    @property
    def dot_rows(self) -> int:
        """The rows of activations whose integer sums with `PANEL_VECTORS` fit in the registers."""
        return 2 if self.dot_lanes == 4 and self.architecture == "x86-64" else 4
