"""What a recording is made of."""

import dataclasses
import math
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

from xnpy.core.diversion import Op
from xnpy.core.dtypes import DType
from xnpy.core.entropy import write_fresh_offset
from xnpy.core.storage import Storage


def users_line() -> str:
    """The file and line from which the program called xnpy."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("xnpy."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@dataclasses.dataclass(eq=False)
class Temporary:
    """A buffer that the function allocated or was given, and the numbers of the first and last call that need it."""

    dtype: DType
    count: int
    original: weakref.ref[Storage]
    line: str
    first: float = math.inf
    last: float = -math.inf
    writes: int = 0


class Piece(NamedTuple):
    """Stands in a recorded call for a view of a temporary."""

    temporary: Temporary
    offset: int
    length: int


def buffers_in(*operands: object) -> list[Temporary | Storage]:
    """The temporaries, and the storages from outside the function, among recorded operands."""
    return [each.temporary if type(each) is Piece else each for each in operands if isinstance(each, Piece | Storage)]  # type: ignore[misc]


class Call(NamedTuple):
    op: Op
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    line: str

    @property
    def used(self) -> list[Temporary | Storage]:
        return buffers_in(*self.arguments, *self.options.values())

    @property
    def written(self) -> list[Temporary | Storage]:
        return buffers_in(*self.arguments[: self.op.destinations])

    @property
    def is_draw(self) -> bool:
        """Whether it takes entropy from the host, which no graph can do. Such calls run before the others."""
        return self.op.run is write_fresh_offset
