"""Kernels that take programs as template arguments."""

import functools
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.backends.cuda import arguments, declarations
from xnpy.backends.cuda.arguments import SLOTS, Struct
from xnpy.backends.cuda.compiler import Kernel
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.function import Function, PackInto
from xnpy.backends.cuda.launch import PACK_BYTES, STATIC_SHARED_BYTES, spelled
from xnpy.backends.cuda.program_source import source_of
from xnpy.backends.cuda.sources import sources
from xnpy.backends.cuda.stream import Grid, Stream
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import MOST_BUFFERS, Program, Step
from xnpy.core.scalars import bit_pattern
from xnpy.core.storage import Storage

_MOST_SCALARS: Final = declarations.constant("program.cuh", "MOST_SCALARS")
_KEPT_LOADED: Final = 512
_INTEGERS: Final = [struct.Struct(f"{count}q") for count in range(SLOTS)]


class Lanes(NamedTuple):
    """How a thread's lanes lie in each buffer: `Lanes` in program.cuh."""

    length: int
    packed: int
    shared: int
    even: int = 0
    odd: int = 0

    def __str__(self) -> str:
        return f"Lanes<{self.length}, {', '.join(map(bin, self[1:]))}>"

    @property
    def in_packs(self) -> int:
        return self.packed | self.even | self.odd


def bits(flags: Iterable[bool]) -> int:
    return sum(flag << i for i, flag in enumerate(flags))


def addresses_of(buffers: Sequence[Storage], layouts: Sequence[Layout]) -> list[int]:
    return [x.byte_offset + layout.offset * x.dtype.itemsize for x, layout in zip(buffers, layouts, strict=True)]


def for_all_buffers(addresses: Sequence[int]) -> tuple[int, ...]:
    """The slots of a kernel's array of addresses."""
    return *addresses, *[0] * (MOST_BUFFERS - len(addresses))


def aligned_among(addresses: list[int]) -> int:
    """A bit for each address that is aligned, or -1 if all are."""
    if functools.reduce(operator.or_, addresses) % PACK_BYTES == 0:
        return -1
    return bits(address % PACK_BYTES == 0 for address in addresses)


def has_room_for_scalars(plan: ProgramPlan) -> bool:
    return len(plan.scalars) <= _MOST_SCALARS


@functools.lru_cache(maxsize=CACHE_SIZE)
def copying(dtype: DType, dst: Layout, src: Layout) -> ProgramPlan:
    return ProgramPlan(Program([Step("load", dtype), Step("store", dtype, (0,))]), dst.shape, (dst, src))


def scalar_slots(plan: ProgramPlan) -> list[int]:
    return [bit_pattern(*each) for each in zip(plan.scalars, plan.program.scalars, strict=True)]


TemplateArguments: TypeAlias = tuple[Program | Lanes | str | int, ...]


program_templates: Final[list["ProgramTemplate"]] = []


class ProgramTemplate:
    """A kernel template whose one parameter is a struct. Its first `varying` slots are given at each launch."""

    def __init__(self, file: str, name: str, varying: int) -> None:
        self.file, self.name, self.varying = file, name, varying
        program_templates.append(self)

    @functools.cached_property
    def parameter(self) -> Struct:
        (only,) = declarations.signature(self.file, self.name).parameters
        return Struct(self.file, only.type)

    @functools.cached_property
    def _fixed(self) -> struct.Struct:
        (only,) = declarations.signature(self.file, self.name).parameters
        return struct.Struct(arguments.slot_codes(self.file, only)[self.varying :])

    def text_of(self, instance: TemplateArguments) -> Kernel:
        names = [f"Program{i}" if isinstance(each, Program) else spelled(each) for i, each in enumerate(instance)]
        structs = [source_of(each, name) for each, name in zip(instance, names, strict=True) if type(each) is Program]
        return Kernel(self.file, f"{self.name}<{', '.join(names)}>", sources()[self.file] + "".join(structs).encode())

    def prepare(self, device: Device, instance: TemplateArguments, grid: Grid, **members: Any) -> "Launch":
        """`members` are all of the struct's, with any values for those that vary."""
        fixed = self._fixed.pack(*self.parameter.of(**members)[self.varying :])
        return Launch(_function_for(device, self, instance, grid[3] > 0), fixed, grid)

    @functools.cached_property
    def pack_into(self) -> PackInto:
        """Takes the bytes that were packed beforehand, and then the slots that vary."""
        fixed_start, pack_fixed = 8 * self.varying, struct.Struct(f"{self._fixed.size}s").pack_into

        def pack_into(slots: Any, start: int, fixed: bytes, *varying: int) -> None:
            _INTEGERS[len(varying)].pack_into(slots, start, *varying)
            pack_fixed(slots, start + fixed_start, fixed)

        return pack_into


@functools.lru_cache(_KEPT_LOADED)
def _function_for(device: Device, template: ProgramTemplate, instance: TemplateArguments, has_shared: bool) -> Function:
    shared_bytes = (device.shared_memory - STATIC_SHARED_BYTES) * has_shared
    return Function(device, template.text_of(instance), template.pack_into, shared_bytes)


class Launch(NamedTuple):
    function: Function
    fixed: bytes
    grid: Grid

    def _with_scalars(self, plan: ProgramPlan) -> "Launch":
        """This launch with the plan's scalars, for a struct that ends in those."""
        slots = struct.pack(f"{len(plan.scalars)}q", *scalar_slots(plan)).ljust(8 * _MOST_SCALARS, b"\0")
        return Launch(self.function, self.fixed[: -len(slots)] + slots, self.grid)

    def __call__(self, stream: Stream, varying: Sequence[int]) -> None:
        """`varying` fills the first slots. Any that it leaves out keep what an earlier launch put there."""
        function, fixed, grid = self
        stream.launch(function, (fixed, *varying), grid)
