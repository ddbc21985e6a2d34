"""Packing a kernel's arguments by name.

The functions here are generated from a kernel's signature, with a real keyword parameter for each of the kernel's. So
Python itself refuses a missing, extra or misspelt name, and the check costs a small op nothing.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from xnpy.kernels.cpu.signature import Signature

Launcher: TypeAlias = Callable[[bytes, int, float], None]
"""Takes the packed block, the count of work items, and the cycles for each."""

# The generated code's own names start with an underscore, to keep clear of the kernel's.
_PACK: Final = """
def _make():
    def pack(*, {all_names}):
        return _pack_all({addresses} {numbers}) {rest}
    return pack
"""
_RUN: Final = """
def _make(_launch):
    def run(_items, _cycles, /, *, {all_names}):
        _launch(_pack_all({addresses} {numbers}) {rest}, _items, _cycles)
    return run
"""
_PREPARE: Final = """
def _make(_launch):
    def prepare(_items, _cycles, /, *, {other_names}):
        _others = _pack_numbers({numbers}) {rest}
        def run(_more=b"", /, {address_keywords}):
            _launch(_pack_addresses({addresses}) + _others + _more, _items, _cycles)
        run.__qualname__ = prepare.__qualname__
        return run
    return prepare
"""


def packer(kernel: str, signature: Signature) -> Callable[..., bytes]:
    """`pack(**arguments)`, which gives the block."""
    return _generate(_PACK, kernel, signature)


def runner(kernel: str, signature: Signature, launch: Launcher) -> Callable[..., None]:
    """`run(items, cycles, **arguments)`."""
    return _generate(_RUN, kernel, signature, launch)


def preparer(kernel: str, signature: Signature, launch: Launcher) -> Callable[..., Callable[..., None]]:
    """`prepare(items, cycles, **all_but_the_addresses)`, which packs those once and gives `run(**addresses)`.

    Bytes that `run` is given first go on the end of the kernel's `Rest`.
    """
    return _generate(_PREPARE, kernel, signature, launch)


def _generate(template: str, kernel: str, signature: Signature, *launch: Launcher) -> Callable[..., Any]:
    function: Callable[..., Any] = _maker(template, signature)(*launch)
    # Python's errors about arguments begin with this name.
    function.__qualname__ = kernel
    return function


@functools.cache
def _maker(template: str, signature: Signature) -> Callable[..., Any]:
    addresses, numbers, rest = signature
    other_names = [*dict.fromkeys(slot.parameter for slot in numbers), *([rest] if rest else [])]
    source = template.format(
        all_names=", ".join([*addresses, *other_names]),
        other_names=", ".join(other_names),
        addresses="".join(f"{name}, " for name in addresses),
        address_keywords=", ".join(["*", *addresses]) if addresses else "",
        numbers=", ".join(slot.parameter + slot.path for slot in numbers),
        rest=f"+ {rest}" if rest else "",
    )
    address_codes, number_codes = "q" * len(addresses), "".join("d" if slot.is_float else "q" for slot in numbers)
    names: dict[str, Any] = {
        "_pack_all": struct.Struct(address_codes + number_codes).pack,
        "_pack_addresses": struct.Struct(address_codes).pack,
        "_pack_numbers": struct.Struct(number_codes).pack,
    }
    exec(compile(source, "<kernel arguments>", "exec"), names)
    maker: Callable[..., Any] = names["_make"]
    return maker
