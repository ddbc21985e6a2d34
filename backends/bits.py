"""The names that kernels know dtypes by."""

from typing import Final

from xnpy.core.dtypes import DType

WORDS: Final = {dtype: f"uint{8 * dtype.itemsize}" for dtype in DType}
"""The unsigned type as wide as each dtype. Ops that only move data are compiled for each width, not each dtype."""

NAMES: Final = {dtype: dtype.name for dtype in DType}
"""`dtype.name`, which is too slow for the call path."""
