"""Reading kernels' parameters, structs and constants from the CUDA sources, so that Python need not state them again.

This is no C++ parser. It knows the few forms below and refuses any other, and a test checks it against the compiler.
"""

import functools
import keyword
import re
from typing import Final, NamedTuple

from xnpy.backends.cuda.sources import sources, with_headers
from xnpy.core.errors import DriverError

POINTER: Final = "*"

# Each pattern gives a name and what is declared under it. One for all names compiles once, which keeps the start quick.
_KERNEL: Final = (
    r"^template <(?P<template>[^<>]*)>\s+__global__ void\s+(?:__launch_bounds__\([^{;]*?\)\s+)?"
    r"(?P<name>\w+)\((?P<parameters>[^()]*)\)\s*\{"
)
_STRUCT: Final = r"^struct (?:alignas\(\d+\) )?(?P<name>\w+) \{(?P<body>(?:.*\n)*?)\};"
_CONSTANTS: Final = r"^constexpr int ([^;]*);"


class Field(NamedTuple):
    """A kernel's parameter or a struct's member."""

    name: str
    type: str
    """As it is written, or POINTER for any pointer."""
    length: int | None
    """If it is an array."""


class Signature(NamedTuple):
    template_parameters: list[str]
    parameters: list[Field]


def _unreadable(what: str) -> DriverError:
    return DriverError(f"{what} is not declared in a form that Python can read")


def _find(pattern: str, texts: list[bytes], name: str, what: str) -> re.Match[str]:
    for text in texts:
        for found in re.finditer(pattern, text.decode(), re.MULTILINE) if name.encode() in text else ():
            if found["name"] == name:
                return found
    raise _unreadable(f"{what} {name}")


def _split(declarations: str) -> list[str]:
    """At the commas that are not within template arguments."""
    return [part.strip() for part in re.split(r",(?![^<]*>)", declarations)]


def _fields(declaration: str, owner: str) -> list[Field]:
    """Of one declaration, such as "const T* src" or "int64 extent, stride[4]"."""
    first, *others = _split(declaration)
    written, _, name = " ".join(first.split()).removeprefix("const __grid_constant__ ").rpartition(" ")
    type = POINTER if written.endswith("*") else written
    names = [re.fullmatch(r"([a-z]\w*)(?:\[(\d+)\])?", each) for each in (name, *others)]
    fields = [Field(each[1], type, int(each[2]) if each[2] else None) for each in names if each]
    # In `T* a, b` only the first is a pointer.
    if not type or len(fields) < len(names) or (type == POINTER and others):
        raise DriverError(f"{owner}: Python cannot read the declaration {declaration.strip()!r}")
    if reserved := [field.name for field in fields if keyword.iskeyword(field.name)]:
        raise DriverError(f"{owner}: {reserved[0]!r} is a keyword of Python, so no argument can have that name")
    return fields


@functools.cache
def signature(file: str, kernel: str) -> Signature:
    """Of `template <...> __global__ void __launch_bounds__(...) kernel(...)`, whose bounds are optional."""
    found = _find(_KERNEL, [sources()[file]], kernel, f"{file}: the kernel")
    template, parameters = found["template"], found["parameters"]
    fields = [field for each in _split(parameters) for field in _fields(each, f"{file}: {kernel}")]
    return Signature([each.split()[-1] for each in _split(template)], fields)


@functools.cache
def members(file: str, struct: str) -> list[Field]:
    """The data members of a struct in the file or in a header. Comments and member functions are passed over."""
    body = _find(_STRUCT, with_headers(file), struct, f"{file}: the struct")["body"]
    body, blocks = re.sub("//.*", "", body), 1
    while blocks:
        body, blocks = re.subn(r"\{[^{}]*\}", ";", body)
    declarations = [each for each in body.split(";") if each.strip() and "(" not in each]
    return [field for each in declarations for field in _fields(each, f"{file}: {struct}")]


@functools.cache
def constant(file: str, name: str) -> int:
    """The value of `constexpr int NAME = 123` at the top level of a file or header, where commas may join several."""
    declared = ",".join(re.findall(_CONSTANTS, sources()[file].decode(), re.MULTILINE))
    for each in declared.split(","):
        found, _, value = each.strip().partition(" = ")
        if found == name and value.isdecimal():
            return int(value)
    raise _unreadable(f"{file}: the constant {name}")
