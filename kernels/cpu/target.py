"""The processor that kernels are compiled for, and the sizes that the kernels and their callers agree on.

Importing this does not import Numba.
"""

import os
from typing import Final

import llvmlite.binding as llvm

CPU_NAME: Final[str] = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()


def _feature_string() -> str:
    if "NUMBA_CPU_FEATURES" in os.environ or CPU_NAME.lower() == "generic":
        return os.environ.get("NUMBA_CPU_FEATURES", "")
    try:
        found: str = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        return ""
    # Numba leaves AVX out when told to, and it compiles every kernel too.
    unwanted = ("+avx", "+f16c", "+fma") if os.environ.get("NUMBA_ENABLE_AVX") == "0" else ()
    return ",".join(f"-{each[1:]}" if each.startswith(unwanted) else each for each in found.split(","))


FEATURE_STRING: Final = _feature_string()
FEATURES: Final = frozenset(each[1:] for each in FEATURE_STRING.split(",") if each.startswith("+"))

LANES: Final = 16

LINE_BYTES: Final = 64
AHEAD_BYTES: Final = 512
"""How far ahead a loop that streams through memory prefetches."""

SCRATCH_BYTES: Final = 2 << 20
"""Each thread's own memory, which a kernel may use as it likes."""

# A product is cut into tiles whose float32 operands fit in a core's L2 cache together.
TILE_ROWS: Final = 192
TILE_COLUMNS: Final = 256
TILE_DEPTH: Final = 256
PANEL_COLUMNS: Final = 2 * LANES if "avx512f" in FEATURES else LANES
"""Two registers of float32, so that each element of the other operand serves two multiplications."""
QUERY_TILE: Final = TILE_ROWS // 2

MOST_REACH: Final = 320
"""How far apart a convolution's taps may read one copy of their input, if a tile's copies are to fit in scratch."""

STRIP_COLUMNS: Final = 1024
"""The most columns whose running results a kernel keeps in scratch while it walks down the rows."""
