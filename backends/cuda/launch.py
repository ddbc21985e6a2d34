"""Kernel templates as Python sees them, and the arithmetic of grids."""

import collections
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeAlias

from xnpy.backends.cuda import arguments, declarations
from xnpy.backends.cuda.compiler import Kernel
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.function import Function
from xnpy.backends.cuda.stream import Grid
from xnpy.core import dtypes
from xnpy.core.dtypes import DType
from xnpy.core.errors import DriverError
from xnpy.core.layout import CACHE_SIZE, Layout

BLOCK: Final = declarations.constant("grid.cuh", "BLOCK")
PACK_BYTES: Final = 16
STATIC_SHARED_BYTES: Final = 1024
"""The static shared memory that is set aside for a kernel that may take all the rest as dynamic."""
MOST_BLOCKS: Final = 2**31 - 1
"""The blocks in one grid. Only a kernel whose blocks may each write just a few bytes can need more."""

Instance: TypeAlias = tuple[str | int, ...]

ALL: Final = tuple(dtype.name for dtype in DType)
FLOATS: Final = tuple(dtype.name for dtype in DType if dtype in dtypes.FLOATS)
HALVES: Final = tuple(dtype.name for dtype in DType if dtype.is_half)
INTEGERS: Final = tuple(dtype.name for dtype in DType if dtype in dtypes.INTEGERS)
NUMBERS: Final = (*INTEGERS, *FLOATS)
COMPUTABLE: Final = ("bool", *NUMBERS)
WIDTHS: Final = ("uint8", "uint16", "uint32", "uint64")
BOTH: Final = (False, True)
OR_WIDER: Final = (*((name, name) for name in FLOATS), ("float16", "float32"), ("bfloat16", "float32"))
"""Each float with itself, and each half type with float32."""

templates: Final[list["Template"]] = []
"""Every kernel, so that all can be compiled without running them."""


def each(*choices: Iterable[str | int | Instance]) -> list[Instance]:
    """Every combination of template arguments. A tuple is a choice of several arguments that go together."""
    groups = ([one if isinstance(one, tuple) else (one,) for one in choice] for choice in choices)
    return [sum(chosen, ()) for chosen in itertools.product(*groups)]


def spelled(argument: object) -> str:
    """A template argument in C++."""
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


_LAUNCHER: Final = """
def {name}(_stream, _instance, _grid, /, *, {keywords}):
    _function = _known[_stream.device].get(_instance) or _function_for(_stream.device, _instance, _grid[3])
    _stream.launch(_function, {slots}, _grid)
"""


class Template:
    """A kernel template in a .cu file, with every instance in use.

    If there is a `scope`, the first template argument is a member of that enum or namespace. An instance always has the
    same shared bytes, unless `shared_varies`.
    """

    def __init__(
        self, file: str, name: str, instances: Iterable[Instance], *, scope: str = "", shared_varies: bool = False
    ) -> None:
        self.file, self.name, self.shared_varies = file, name, shared_varies
        prefix = scope and f"{scope}::"
        self.instances = {each: f"{name}<{prefix}{', '.join(map(spelled, each))}>" for each in instances}
        self._functions: dict[Device, dict[Instance, Function]] = collections.defaultdict(dict)
        templates.append(self)

    @functools.cached_property
    def launch(self) -> Callable[..., None]:
        """`launch(stream, instance, grid, parameter=value, ...)` queues the kernel, with the source's own names.

        A pointer is an address, and a struct comes from `Struct.of`.
        """
        parameters = declarations.signature(self.file, self.name).parameters
        names = {"_known": self._functions, "_function_for": self.function}
        return arguments.define(_LAUNCHER, self.file, self.name, parameters, **names)

    def function(self, device: Device, instance: Instance, shared: int = 0) -> Function:
        if instance not in self.instances:
            raise DriverError(f"{self.file}: {self.name} has no instance for {instance}")
        layout = struct.Struct("".join(arguments.parameter_codes(self.file, self.name, instance)))
        shared = device.shared_memory - STATIC_SHARED_BYTES if self.shared_varies else shared
        function = Function(device, Kernel(self.file, self.instances[instance]), layout.pack_into, shared)
        return self._functions[device].setdefault(instance, function)


_STRIDES, _DIVISOR = arguments.Struct("grid.cuh", "Strides"), arguments.Struct("grid.cuh", "Divisor")


@functools.lru_cache(maxsize=CACHE_SIZE)
def strides_of(layout: Layout) -> arguments.Slots:
    """The kernels' `Strides`, of an operand of shape (batch, heads, rows, columns)."""
    batch, head, row, column = layout.strides
    return _STRIDES.of(batch=batch, head=head, row=row, column=column)


def divisor(value: int) -> arguments.Slots:
    """The kernels' `Divisor`."""
    shift = 31 + (value - 1).bit_length()
    return _DIVISOR.of(value=value, factor=-(-(1 << shift) // value), shift=shift)


def grid_of(blocks: int, width: int = BLOCK, height: int = 1, *, shared: int = 0, cluster: int = 1) -> Grid:
    """`blocks` blocks of `width` by `height` threads."""
    return blocks, width, height, shared, cluster


def grid_for(threads: int) -> Grid:
    """Enough blocks of the usual shape for so many threads."""
    return -(-threads // BLOCK), BLOCK, 1, 0, 1


def grids_of(blocks: int, width: int, height: int = 1, *, shared: int = 0) -> Iterator[tuple[int, Grid]]:
    """`grid_of` for any number of blocks: as many grids as it takes, each with the number of its first block."""
    for first in range(0, blocks, MOST_BLOCKS):
        yield first, (min(blocks - first, MOST_BLOCKS), width, height, shared, 1)


def windows_per_row(address: int, itemsize: int, width: int, row_step: int, lanes: int = 0) -> int:
    """How many aligned windows a row may touch. Rows start at multiples of `row_step` elements from `address`."""
    lanes = lanes or PACK_BYTES // itemsize
    lead = lanes - 1 if row_step % lanes else address // itemsize % lanes
    return -(-(lead + width) // lanes)


def threads_and_turns(windows: int) -> tuple[int, int]:
    """For a row of `windows`. Two turns keep more bytes in flight, if each of them is still whole cache lines."""
    return (windows, 1) if windows < 32 else (-(-windows // 16) * 8, 2)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def row_threads(threads: int) -> tuple[int, int]:
    """A block's width and height for rows that want `threads` each: a power of two within a warp, else whole warps."""
    width = power_of_two(threads) if threads <= 32 else threads + -threads % 32
    return width, max(1, 128 // width)
