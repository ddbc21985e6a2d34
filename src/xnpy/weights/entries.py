"""What a file's header says, before any tensor is read."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from xnpy.core.dtypes import DType
from xnpy.core.kinds import QuantFormat
from xnpy.core.layout import Shape


class Entry(NamedTuple):
    """One tensor's place in a file. A quantized one is uint8, with its shape in bytes."""

    path: Path
    offset: int
    dtype: DType
    shape: Shape
    format: QuantFormat | None = None

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, Any]
