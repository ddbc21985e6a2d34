"""Dot products and table look-ups on vectors of bytes, with the best instructions that the target has."""

from collections.abc import Sequence
from typing import Final

from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.vectors import Vec, constant, joined, listed, select

# x86's instructions, by the bytes in a register.
_MULTIPLY_BYTES: Final = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_MULTIPLY_PAIRS: Final = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_COPY_SIGNS: Final = {16: "ssse3.psign.b.128", 32: "avx2.psign.b"}
_SHUFFLE_BYTES: Final = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}

_MOST_INT16: Final = 32767


def _call(name: str, dtype: str, *operands: Vec) -> Vec:
    """An instruction whose result is as wide as its first operand."""
    model = Vec("", dtype, operands[0].lanes * operands[0].bits // constant(0, dtype).bits)
    return model.like(ir.call_external(model.type, f"llvm.{name}", *operands))


def look_up(table: Sequence[int], indices: Vec) -> Vec:
    """Each uint8 from 0 to 15 picks one of 16 uint8."""
    target = ir.target()
    if indices.lanes > 4 * target.dot_lanes:
        return joined([look_up(table, half) for half in indices.halves()])
    repeated = listed([*table] * (indices.lanes // 16), "uint8")
    if target.has("ssse3"):
        return _call(f"x86.{_SHUFFLE_BYTES[indices.lanes]}", "uint8", repeated, indices)
    if target.architecture == "arm64":
        return _call("aarch64.neon.tbl1.v16i8", "uint8", repeated, indices)
    found = constant(table[0], "uint8", indices.lanes)
    for index in range(1, 16):
        found = select(indices.equals(index), table[index], found)
    return found


def wants_signed_codes(largest: int) -> bool:
    """Whether `ByteDots` is to get codes up to `largest` as int8 around their zero, and not as uint8."""
    if ir.target().has("ssse3"):
        return not ir.target().has_vnni and 2 * largest * 127 > _MOST_INT16
    return largest > 127


class ByteDots:
    """A running sum in each int32 lane, to which `add` adds four products of bytes. For use in a plain function."""

    def __init__(self, start: Vec, largest: int) -> None:
        """No code will be above `largest`."""
        self._total, self._largest = start, largest
        self._pairs: Vec | None = None
        """Without VNNI, x86 adds products in pairs, as int16. Their sum is widened only when no more would fit."""
        self._pair_count = 0

    def add(self, codes: Vec, factors: Vec) -> None:
        """The factors are int8 from -127 on."""
        target, total = ir.target(), self._total
        if target.has_vnni:
            operands = total, codes.bitcast("int32"), factors.bitcast("int32")
            self._total = _call(f"x86.avx512.vpdpbusd.{8 * codes.lanes}", "int32", *operands)
        elif target.has("ssse3"):
            self._add_pairs(codes, factors)
        elif target.has("dotprod"):
            self._total = _call("aarch64.neon.sdot.v4i32.v16i8", "int32", total, codes, factors)
        else:
            products = codes.to("int16") * factors.to("int16")
            pairs = products.shuffle(range(0, codes.lanes, 2)) + products.shuffle(range(1, codes.lanes, 2))
            words = pairs.bitcast("int32")
            self._total = total + (words << 16 >> 16) + (words >> 16)

    def _add_pairs(self, codes: Vec, factors: Vec) -> None:
        largest = 128 if codes.is_signed else self._largest
        if codes.is_signed:
            # The instruction wants one unsigned factor, so the codes' signs move to the other.
            has_instruction = codes.lanes in _COPY_SIGNS
            if has_instruction:
                factors = _call(f"x86.{_COPY_SIGNS[codes.lanes]}", "int8", factors, codes)
            else:
                factors = select(codes < 0, -factors, factors)
            codes = abs(codes)
        pairs = _call(f"x86.{_MULTIPLY_BYTES[codes.lanes]}", "int16", codes, factors)
        self._pairs = pairs if self._pairs is None else self._pairs + pairs
        self._pair_count += 1
        if (self._pair_count + 1) * 2 * largest * 127 > _MOST_INT16:
            self.total()

    def total(self) -> Vec:
        if (pairs := self._pairs) is not None:
            ones = constant(1, "int16", pairs.lanes)
            self._total += _call(f"x86.{_MULTIPLY_PAIRS[2 * pairs.lanes]}", "int32", pairs, ones)
            self._pairs, self._pair_count = None, 0
        return self._total
