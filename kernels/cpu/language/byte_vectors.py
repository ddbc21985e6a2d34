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


def _fit_int16(pairs: int, largest: int) -> bool:
    return 2 * pairs * largest * 127 < 1 << 15


def wants_signed_codes(largest: int) -> bool:
    """Whether `ByteDots` is to get codes up to `largest` as int8 around their zero, and not as uint8."""
    return not ir.target().has_vnni and not _fit_int16(1, largest)


def _evens_and_odds(x: Vec) -> tuple[Vec, Vec]:
    pairs = x.bitcast("int16" if x.is_signed else "uint16")
    return (pairs << 8 >> 8).to("int16"), (pairs >> 8).to("int16")


def _pair_products(codes: Vec, factors: Vec) -> Vec:
    """The products of bytes, added in pairs as int16."""
    if not ir.target().has("ssse3"):
        even, odd = map(Vec.__mul__, _evens_and_odds(codes), _evens_and_odds(factors))
        return even + odd
    if codes.is_signed:
        # The instruction wants one unsigned operand, so the codes' signs move to the other.
        if codes.lanes in _COPY_SIGNS:
            factors = _call(f"x86.{_COPY_SIGNS[codes.lanes]}", "int8", factors, codes)
        else:
            factors = select(codes < 0, -factors, factors)
        codes = abs(codes)
    return _call(f"x86.{_MULTIPLY_BYTES[codes.lanes]}", "int16", codes, factors)


def _pair_sums(x: Vec) -> Vec:
    """int16, added in pairs as int32."""
    if ir.target().architecture == "x86-64":
        return _call(f"x86.{_MULTIPLY_PAIRS[2 * x.lanes]}", "int32", x, constant(1, "int16", x.lanes))
    return x.shuffle(range(0, x.lanes, 2)).to("int32") + x.shuffle(range(1, x.lanes, 2)).to("int32")


def _in_turn(x: Vec) -> Vec:
    """x, behind a barrier that computes it here. LLVM would finish one sum after another, and run out of registers."""
    if ir.target().architecture != "x86-64":
        return x
    return x.like(ir.compute(f'call {x.type} asm sideeffect "", "=v,0"({x.typed})'))


class ByteDots:
    """A running sum in each int32 lane, to which `add` adds four products of bytes. For use in a plain function."""

    def __init__(self, lanes: int, largest: int, correction: Vec | None = None) -> None:
        """No code will be above `largest`.

        The sums start from `correction`, which moves the codes' zero to the middle of their range. It is an int32 if
        the target `has_byte_dots`, or else two int16: one for the first two products of every four, one for the others.
        """
        self._total, self._largest = constant(0, "int32", lanes), largest
        self._pairs: Vec | None = None
        """Where no one instruction does it all, products are summed in int16 until no more would fit."""
        self._pair_count, self._is_corrected = 0, correction is not None
        if correction is not None and ir.target().has_byte_dots:
            self._total = correction.splat(lanes)
        elif correction is not None:
            self._pairs = correction.splat(lanes).bitcast("int16")

    def add(self, codes: Vec, factors: Vec) -> None:
        """The factors are int8 from -127 on."""
        if ir.target().has_vnni:
            operands = self._total, codes.bitcast("int32"), factors.bitcast("int32")
            self._total = _call(f"x86.avx512.vpdpbusd.{8 * codes.lanes}", "int32", *operands)
        elif ir.target().has("dotprod"):
            self._total = _call("aarch64.neon.sdot.v4i32.v16i8", "int32", self._total, codes, factors)
        else:
            products = _pair_products(codes, factors)
            self._pairs = _in_turn(products if self._pairs is None else self._pairs + products)
            self._pair_count += 1
            if self._is_corrected:
                # The sums may wrap around on the way, as long as they end within range.
                assert _fit_int16(self._pair_count, (self._largest + 1) // 2)
            elif not _fit_int16(self._pair_count + 1, 128 if codes.is_signed else self._largest):
                self.total()

    def total(self) -> Vec:
        if self._pairs is not None:
            self._total += _pair_sums(self._pairs)
            self._pairs, self._pair_count = None, 0
        return self._total
