"""The types of a vector's lanes, and how LLVM spells them and their constants."""

import ctypes
import struct
from typing import Final

BITS: Final = {
    "mask": 1,
    "int8": 8, "int16": 16, "int32": 32, "int64": 64,
    "uint8": 8, "uint16": 16, "uint32": 32, "uint64": 64,
    "float16": 16, "float32": 32, "float64": 64,
}  # fmt: skip
"""A mask is what a comparison gives. float16 is here only to be converted, on processors that can."""

_FLOAT_NAMES: Final = {"float16": "half", "float32": "float", "float64": "double"}


def is_float(dtype: str) -> bool:
    return dtype in _FLOAT_NAMES


def is_signed(dtype: str) -> bool:
    """Whether it is a signed integer."""
    return dtype.startswith("int")


def integer_range(dtype: str) -> range:
    lowest = -(1 << (BITS[dtype] - 1)) if is_signed(dtype) else 0
    return range(lowest, lowest + (1 << BITS[dtype]))


def llvm_type(dtype: str, lanes: int = 1) -> str:
    lane = _FLOAT_NAMES.get(dtype) or f"i{BITS[dtype]}"
    return lane if lanes == 1 else f"<{lanes} x {lane}>"


def intrinsic_suffix(dtype: str, lanes: int) -> str:
    """How an intrinsic's name says which type it is for, such as "v16f32"."""
    lane = f"{'f' if is_float(dtype) else 'i'}{BITS[dtype]}"
    return lane if lanes == 1 else f"v{lanes}{lane}"


def literal(value: float, dtype: str) -> str:
    """One lane's constant."""
    if is_float(dtype):
        # LLVM spells every float as the bits of a double, which must be exact in the narrower type.
        rounded = ctypes.c_float(value).value if dtype == "float32" else value
        return "0x" + struct.pack(">d", rounded).hex()
    if value % 1 or int(value) not in integer_range(dtype):
        raise TypeError(f"{value} is not a value of {dtype}")
    # LLVM spells every integer as a signed one.
    half_range = 1 << (BITS[dtype] - 1)
    return str((int(value) + half_range) % (2 * half_range) - half_range)
