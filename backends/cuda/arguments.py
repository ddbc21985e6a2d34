"""Kernel arguments by name, laid out as the CUDA source declares them.

Each number or pointer takes one 8-byte slot, and a struct takes the slots of its members. The functions that put named
arguments in order are generated with real keyword parameters: Python itself then refuses a missing or unknown name, and
a launch pays for no dictionary and no loop.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypeAlias

from xnpy.backends.cuda import declarations
from xnpy.backends.cuda.declarations import POINTER, Field
from xnpy.core.dtypes import DType
from xnpy.core.errors import DriverError

SLOTS: Final = 128
"""The most that a launch passes one by one."""
MOST_BYTES: Final = 4096
"""Of all a kernel's parameters."""

Slots: TypeAlias = tuple[float, ...]

_CODES: Final = {POINTER: "q", "int64": "q", "uint64": "Q", "float64": "d"}
"""Of the `struct` module. A narrower type would not fill its slot."""


def _is_struct(field: Field) -> bool:
    return field.type.isidentifier() and field.type[0].isupper()


def slot_codes(file: str, field: Field, codes: Mapping[str, str] = _CODES) -> str:
    """A `struct` code for each slot that the field takes."""
    if field.type in codes:
        element = codes[field.type]
    elif _is_struct(field):
        element = "".join(slot_codes(file, member) for member in declarations.members(file, field.type))
    else:
        raise DriverError(f"{file}: {field.name} must be a pointer, int64, uint64, float64 or struct, got {field.type}")
    return element * (field.length or 1)


def parameter_codes(file: str, kernel: str, instance: Iterable[object]) -> list[str]:
    """The `slot_codes` of each parameter of a kernel, given its template arguments."""
    names, parameters = declarations.signature(file, kernel)
    floats = [dtype.name for dtype in DType if dtype.is_float]
    # As in types.cuh.
    scalars = {f"Scalar<{name}>": "d" if each in floats else "q" for name, each in zip(names, instance, strict=True)}
    codes = [slot_codes(file, parameter, _CODES | scalars) for parameter in parameters]
    # The driver is told that parameter i starts at slot i.
    if any(len(each) > 1 for each in codes[:-1]) or any(parameter.length for parameter in parameters):
        raise DriverError(f"{file}: {kernel} may take a struct only as its last parameter, and no array")
    if (slots := sum(map(len, codes))) > SLOTS:
        raise DriverError(f"{file}: the parameters of {kernel} take {slots} slots, and a launch has {SLOTS}")
    return codes


def _padded(values: Iterable[float], slots: int) -> Slots:
    given = tuple(values)
    return given + (0,) * (slots - len(given))


def _slots_expression(file: str, field: Field) -> str:
    if field.length:
        values = f"_chain({field.name})" if _is_struct(field) else field.name
        return f"*_padded({values}, {len(slot_codes(file, field))})"
    return f"*{field.name}" if _is_struct(field) else field.name


def define(source: str, file: str, name: str, fields: list[Field], **namespace: Any) -> Callable[..., Any]:
    """Run a `def`, with the fields' names in place of {keywords} and the tuple of their slots in place of {slots}."""
    keywords = ", ".join(field.name for field in fields)
    slots = "(" + "".join(f"{_slots_expression(file, field)}, " for field in fields) + ")"
    namespace.update(_padded=_padded, _chain=itertools.chain.from_iterable)
    exec(compile(source.format(name=name, keywords=keywords, slots=slots), f"<{file}>", "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


class Struct:
    """A struct that kernels take, declared in a .cu file or in a header."""

    def __init__(self, file: str, name: str) -> None:
        self.file, self.name = file, name

    @functools.cached_property
    def of(self) -> Callable[..., Slots]:
        """`of(member=value, ...)` makes an argument. An array member takes an iterable, and zeros fill its rest."""
        members = declarations.members(self.file, self.name)
        return define("def {name}(*, {keywords}): return {slots}", self.file, self.name, members)
