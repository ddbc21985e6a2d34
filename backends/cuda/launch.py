"""Kernel templates as Python sees them, and the arithmetic of grids."""

import itertools
import struct
from collections.abc import Iterable
from typing import Any, Final, TypeAlias

from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.stream import Stream
from xnpy.core import dtypes
from xnpy.core.dtypes import DType

BLOCK: Final = 256
PACK_BYTES: Final = 16
MOST_BLOCKS: Final = 2**31 - 1
"""In one grid. Only a kernel whose blocks may each write just a few bytes can need more."""

Instance: TypeAlias = tuple[str | bool, ...]

ALL: Final = tuple(dtype.name for dtype in DType)
FLOATS: Final = tuple(dtype.name for dtype in DType if dtype in dtypes.FLOATS)
INTEGERS: Final = tuple(dtype.name for dtype in DType if dtype in dtypes.INTEGERS)
NUMBERS: Final = (*INTEGERS, *FLOATS)
WIDTHS: Final = ("uint8", "uint16", "uint32", "uint64")
BOTH: Final = (False, True)

templates: Final[list["Template"]] = []
"""Every kernel, so that all can be compiled without running them."""


def each(*choices: Iterable[str | bool]) -> list[Instance]:
    """Every combination of template arguments."""
    return list(itertools.product(*choices))


def _spelled(argument: str | bool) -> str:
    return argument if isinstance(argument, str) else str(argument).lower()


class Template:
    """A kernel template in a .cu file, with the `struct` format of its arguments and every instance in use.

    If there is an `enum`, the first template argument is one of its members.
    """

    def __init__(self, file: str, name: str, format: str, instances: Iterable[Instance], *, enum: str = "") -> None:
        self.file, self.arguments = file, struct.Struct(format)
        prefix = enum and f"{enum}::"
        self.instances = {each: f"{name}<{prefix}{', '.join(map(_spelled, each))}>" for each in instances}
        self.pack_into = self.arguments.pack_into
        self.loaded: dict[tuple[object, Instance], Any] = {}
        templates.append(self)

    def launch(
        self,
        stream: Stream,
        instance: Instance,
        blocks: int,
        *arguments: float,
        width: int = BLOCK,
        height: int = 1,
        shared: int = 0,
        cluster: int = 1,
    ) -> None:
        """Queue `blocks` blocks of `width` by `height` threads. An instance always has the same `shared` bytes."""
        function = self.loaded.get((stream.device, instance)) or self.load(stream.device, instance, shared)
        stream.launch(function, self.pack_into, arguments, (blocks, width, height, shared, cluster))

    def launch_in_grids(self, stream: Stream, instance: Instance, blocks: int, *arguments: float, **block: int) -> None:
        """`launch` of any number of blocks, for a kernel whose first parameter is the number of its first block."""
        for first in range(0, blocks, MOST_BLOCKS):
            self.launch(stream, instance, min(blocks - first, MOST_BLOCKS), first, *arguments, **block)

    def load(self, device: Device, instance: Instance, shared: int = 0) -> Any:
        function = device.function(self.file, self.instances[instance])
        device.allow_shared_memory(function, shared)
        self.loaded[device, instance] = function
        return function


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK)


def windows_per_row(address: int, itemsize: int, width: int, row_step: int, lanes: int = 0) -> int:
    """How many aligned windows a row may touch. Rows start at multiples of `row_step` elements from `address`."""
    lanes = lanes or PACK_BYTES // itemsize
    lead = lanes - 1 if row_step % lanes else address // itemsize % lanes
    return -(-(lead + width) // lanes)


def threads_and_turns(windows: int) -> tuple[int, int]:
    """For a row of `windows`. Two turns keep more bytes in flight, if each of them is still whole cache lines."""
    return (windows, 1) if windows < 32 else (-(-windows // 16) * 8, 2)


def row_threads(threads: int) -> tuple[int, int]:
    """A block's width and height for rows that want `threads` each: a power of two within a warp, else whole warps."""
    width = 1 << (threads - 1).bit_length() if threads <= 32 else threads + -threads % 32
    return width, max(1, 128 // width)
