"""What the caller of a compiled kernel has to know about it."""

from typing import NamedTuple


class Slot(NamedTuple):
    parameter: str
    path: str
    """Where the number lies in the argument, such as ".strides[2]". Empty if the argument is the number."""
    is_float: bool


class Signature(NamedTuple):
    """A kernel's block of 8-byte slots: first the addresses, then the numbers, then any count of int64s for `rest`."""

    addresses: tuple[str, ...]
    numbers: tuple[Slot, ...]
    rest: str | None
