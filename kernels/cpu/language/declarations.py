"""What marks a function for the front end, and the annotations of a kernel's parameters.

A kernel's `def` is the only declaration of its arguments. After (start, stop, scratch), each parameter is one of:

    int, bool, float          a number that is passed when the kernel runs
    tuple[int, int]           a tuple of them
    a NamedTuple              a record of numbers, tuples and records, as in `geometry`
    Annotated[Pointer, dtype] an address; the dtype is a name such as "int64", or `Chosen`
    Annotated[float, Chosen]  a number that is an int64 in some instances and a float64 in others
    Rest                      any number of int64s, as the last parameter
    anything else, as `str`   a constant that is chosen when the kernel compiles
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Final, NamedTuple, TypeAlias, TypeVar, cast

from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.pointers import Pointer

F = TypeVar("F", bound=Callable[..., Any])


class Chosen(NamedTuple):
    """A dtype that the caller gives under this name when it asks for the kernel. Each choice is compiled apart."""

    name: str


REST: Final = "rest"

Data: TypeAlias = Annotated[Pointer, Chosen("dtype")]
Parameters: TypeAlias = Annotated[Pointer, Chosen("parameters")]
Result: TypeAlias = Annotated[Pointer, Chosen("result")]
Int64s: TypeAlias = Annotated[Pointer, "int64"]
Rest: TypeAlias = Annotated[Pointer, REST]


def kernel(function: F) -> F:
    """Mark a function that Python launches. It takes (start, stop, scratch, ...) and does work items start to stop."""
    function.__dict__["role"] = "kernel"
    return function


def helper(function: F) -> F:
    """Mark a function with loops or branches that kernels call. It compiles once for each set of argument types."""

    @functools.wraps(function)
    def in_python(*arguments: object, **keywords: object) -> object:
        # Run as a plain function, its operators would follow other rules.
        if ir.is_writing():
            raise TypeError(f"only a kernel or a @helper can call the helper `{function.__name__}`")
        return function(*arguments, **keywords)

    in_python.__dict__["role"] = "helper"
    return cast(F, in_python)


def costs(cycles: float) -> None:
    """Add to the cost of a work item that the kernel reports, where its caller cannot know what it will compute."""
    ir.current().module.cycles += cycles


def role_of(function: object) -> str | None:
    """Either "kernel" or "helper", or None for a plain function."""
    return getattr(function, "role", None)
