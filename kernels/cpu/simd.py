"""Explicit vectors for Numba kernels. All code that emits LLVM IR is in this module and in `inline`.

A `Vec` is 16 lanes on every processor: two AVX2 registers, one AVX-512 register, four NEON ones. LLVM lowers its
operations to whatever the target has, so kernels are portable, vectorised even in place, and add in one fixed order
without fast-math flags. A `Pointer` knows its dtype: loads widen half types to float32 and stores round once.

These classes emit IR when used, so they run only inside `@inline` functions, or as Numba values of the same name.
"""

from __future__ import annotations

import math
import platform
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from xnpy.kernels.cpu.target import FEATURES, LANES, LINE_BYTES

Operand: TypeAlias = "Vec | float"

_BITS: Final = {
    "mask": 1, "bool": 8, "uint8": 8, "int8": 8, "uint16": 16, "int16": 16, "float16": 16, "bfloat16": 16, "uint32": 32,
    "int32": 32, "float32": 32, "uint64": 64, "int64": 64, "float64": 64,
}  # fmt: skip
_HAS_FLOAT16: Final = "f16c" in FEATURES or platform.machine().lower() in ("aarch64", "arm64")
_ADDRESS: Final = ir.IntType(8).as_pointer()

builders: Final[list[Any]] = []
"""The last one is where IR goes. Numba compiles under one global lock."""


def llvm_type(dtype: str, lanes: int = 1) -> Any:
    """Half types are their bits."""
    scalar = {"float32": ir.FloatType(), "float64": ir.DoubleType()}.get(dtype) or ir.IntType(_BITS[dtype])
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def _call(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builders[-1].call(cgutils.get_or_insert_function(builders[-1].module, signature, name), arguments)


def constant(value: float, dtype: str, lanes: int = 1) -> Vec:
    scalar = float(value) if dtype.startswith("float") else int(value)
    return Vec(ir.Constant(llvm_type(dtype, lanes), scalar if lanes == 1 else [scalar] * lanes), dtype, lanes)


def lane_numbers(dtype: str) -> Vec:
    return Vec(ir.Constant(llvm_type(dtype, LANES), list(range(LANES))), dtype, LANES)


def as_vec(value: Operand) -> Vec:
    """A Python number as a scalar constant."""
    if isinstance(value, Vec):
        return value
    return constant(value, "mask" if isinstance(value, bool) else "int64" if isinstance(value, int) else "float64")


def _arithmetic(
    on_floats: str, on_signed: str, on_unsigned: str = "", flip: bool = False
) -> Callable[[Vec, Operand], Vec]:
    def method(self: Vec, other: Operand) -> Vec:
        lhs, rhs = self.aligned(other)[:: -1 if flip else 1]
        name = on_floats if lhs.is_float else on_signed if lhs.is_signed else on_unsigned or on_signed
        return lhs.like(getattr(builders[-1], name)(lhs.value, rhs.value))

    return method


def _comparison(symbol: str) -> Callable[[Vec, Operand], Vec]:
    def method(self: Vec, other: Operand) -> Vec:
        lhs, rhs = self.aligned(other)
        on_floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = on_floats if lhs.is_float else "icmp_signed" if lhs.is_signed else "icmp_unsigned"
        return Vec(getattr(builders[-1], name)(symbol, lhs.value, rhs.value), "mask", lhs.lanes)

    return method


class Vec:
    """A vector, or with one lane a scalar. A scalar operand takes the dtype of the vector that it meets."""

    def __init__(self, value: Any, dtype: str, lanes: int) -> None:
        self.value, self.dtype, self.lanes = value, dtype, lanes
        self.is_float, self.is_signed, self.bits = dtype.startswith("float"), dtype.startswith("int"), _BITS[dtype]

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv", "udiv"), _arithmetic("fdiv", "sdiv", "udiv", flip=True)
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Vec:
        return self.like(builders[-1].fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs") if self.is_float else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("an @inline function cannot branch on a run-time value; use select or choose")

    def like(self, value: Any) -> Vec:
        return Vec(value, self.dtype, self.lanes)

    def aligned(self, other: Operand) -> tuple[Vec, Vec]:
        if not isinstance(other, Vec):
            return self, constant(other, self.dtype, self.lanes)
        if other.lanes > self.lanes:
            return self.to(other.dtype).splat(other.lanes), other
        return self, other.to(self.dtype).splat(self.lanes)

    def splat(self, lanes: int = LANES) -> Vec:
        if self.lanes == lanes:
            return self
        single = builders[-1].insert_element(ir.Constant(llvm_type(self.dtype, 2), None), self.value, ir.IntType(32)(0))
        return Vec(single, self.dtype, 2).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Vec | None = None) -> Vec:
        """The lanes at `picks`, counting on into `other`."""
        if len(picks) == 1:
            return Vec(builders[-1].extract_element(self.value, ir.IntType(32)(picks[0])), self.dtype, 1)
        mask = ir.Constant(llvm_type("int32", len(picks)), list(picks))
        value = builders[-1].shuffle_vector(self.value, (self if other is None else other).value, mask)
        return Vec(value, self.dtype, len(picks))

    def halves(self) -> tuple[Vec, Vec]:
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def fold(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """All lanes combined into a scalar, as a tree."""
        return self if self.lanes == 1 else combine(*self.halves()).fold(combine)

    def bitcast(self, dtype: str) -> Vec:
        lanes = self.lanes * self.bits // _BITS[dtype]
        return Vec(builders[-1].bitcast(self.value, llvm_type(dtype, lanes)), dtype, lanes)

    def _suffix(self) -> str:
        return f"{f'v{self.lanes}' if self.lanes > 1 else ''}{'f' if self.is_float else 'i'}{self.bits}"

    def intrinsic(self, name: str, *others: Operand) -> Vec:
        """One of LLVM's functions whose operands and result share a type."""
        values = [self.aligned(other)[1].value for other in others]
        return self.like(_call(f"llvm.{name}.{self._suffix()}", self.value.type, self.value, *values))

    def to(self, dtype: str) -> Vec:
        """Convert as C does. A float must be within an integer dtype's range."""
        if dtype == self.dtype:
            return self
        if dtype == "mask":
            return self.differs(0)
        to_float, bits = dtype.startswith("float"), _BITS[dtype]
        if self.is_float:
            name = ("fpext" if bits > self.bits else "fptrunc") if to_float else "fptosi"
        elif to_float:
            name = "sitofp" if self.is_signed else "uitofp"
        else:
            name = "trunc" if bits <= self.bits else "sext" if self.is_signed else "zext"
        return Vec(getattr(builders[-1], name)(self.value, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def saturated(self, dtype: str) -> Vec:
        """A float truncated into an integer dtype's range, with NaN as 0."""
        result = constant(0, dtype, self.lanes)
        name = f"llvm.fpto{'s' if result.is_signed else 'u'}i.sat.{result._suffix()}.{self._suffix()}"
        return result.like(_call(name, result.value.type, self.value))


def select(condition: Vec, on_true: Operand, on_false: Operand) -> Vec:
    """Lane by lane. At least one of the two values is a `Vec`."""
    first, second = on_true.aligned(on_false) if isinstance(on_true, Vec) else as_vec(on_false).aligned(on_true)[::-1]
    first, second = (value.splat(max(value.lanes, condition.lanes)) for value in (first, second))
    return first.like(builders[-1].select(condition.value, first.value, second.value))


def choose(condition: Vec, usual: Callable[[], Vec | None], rare: Callable[[], Vec | None]) -> Any:
    """A real branch on a scalar condition."""
    builder, results = builders[-1], []
    with builder.if_else(condition.value, likely=True) as branches:
        for branch, body in zip(branches, (usual, rare), strict=True):
            with branch:
                results.append((body(), builder.block))
    if results[0][0] is None:
        return None
    merged = builder.phi(results[0][0].value.type)
    for result, block in results:
        merged.add_incoming(as_vec(0 if result is None else result).value, block)
    return results[0][0].like(merged)


def any_lane(mask: Vec) -> Vec:
    return mask.bitcast(f"uint{mask.lanes}").differs(0)


def libm(name: str, x: Vec, *more: Operand) -> Vec:
    """A C library function, called for one lane after another."""
    lanes, others = _on_stack(x), [as_vec(other).to(x.dtype).value for other in more]
    with cgutils.for_range(builders[-1], ir.IntType(64)(x.lanes)) as loop:
        slot = lanes + Vec(loop.index, "int64", 1)
        lane = slot.read(1)
        slot.write(lane.like(_call(name + "f" * (x.bits == 32), lane.value.type, lane.value, *others)))
    return lanes.read(x.lanes)


def byte_products(unsigned: Vec, signed: Vec) -> Vec:
    """32 uint8 up to 128 times 32 int8 from -127 on, added in fours: 8 int32."""
    if "avx2" in FEATURES:
        pairs = _call("llvm.x86.avx2.pmadd.ub.sw", llvm_type("int16", 16), unsigned.value, signed.value)
        return Vec(
            _call("llvm.x86.avx2.pmadd.wd", llvm_type("int32", 8), pairs, constant(1, "int16", 16).value), "int32", 8
        )
    products = unsigned.to("int16") * signed.to("int16")
    sums = (products.shuffle(range(0, 32, 2)) + products.shuffle(range(1, 32, 2))).to("int32")
    return sums.shuffle(range(0, 16, 2)) + sums.shuffle(range(1, 16, 2))


def times_sign(x: Vec, sign: Vec) -> Vec:
    """32 int8, negated where `sign` is negative. Where it is 0 the lane is unspecified."""
    if "avx2" in FEATURES:
        return x.like(_call("llvm.x86.avx2.psign.b", x.value.type, x.value, sign.value))
    return select(sign < 0, -x, x)


# Between a dtype's bits in memory and the type that it computes in


def _widen(bits: Vec, dtype: str) -> Vec:
    if dtype == "bfloat16":
        return (bits.to("uint32") << 16).bitcast("float32")
    if dtype != "float16":
        return bits
    if _HAS_FLOAT16:
        half = ir.HalfType() if bits.lanes == 1 else ir.VectorType(ir.HalfType(), bits.lanes)
        wide = builders[-1].fpext(builders[-1].bitcast(bits.value, half), llvm_type("float32", bits.lanes))
        return Vec(wide, "float32", bits.lanes)
    # Moved into a float32's fields, the value is too small by 2**112, subnormals included.
    word = bits.to("uint32")
    magnitude = (((word & 0x7FFF) << 13).bitcast("float32") * 2.0**112).bitcast("uint32")
    return (select((word & 0x7FFF) >= 0x7C00, magnitude | 0x7F800000, magnitude) | (word & 0x8000) << 16).bitcast(
        "float32"
    )


def _to_odd_float32(x: Vec) -> Vec:
    """Inexact values go to their odd neighbour, so that rounding again to a half type is as good as rounding once."""
    if x.dtype == "float32" or x.bits <= 16:
        return x.to("float32")
    if x.dtype == "int64":
        x = select((x >= 2**53) | (x <= -(2**53)), ((x >> 11) | (x & 0x7FF).differs(0)) << 11, x)
    wide = x.to("float64")
    back = wide.to("float32").to("float64")
    return ((wide.to("float32").bitcast("uint32") - (abs(back) > abs(wide))) | back.differs(wide)).bitcast("float32")


def _high_halves(words: Vec) -> Vec:
    if "avx2" not in FEATURES or "avx512f" in FEATURES or words.lanes != 16:
        return (words >> 16).to("uint16")
    # LLVM would narrow the operands of each earlier step, at twice the cost.
    packed = _call("llvm.x86.avx2.packusdw", llvm_type("uint16", 16), *(half.value for half in (words >> 16).halves()))
    return Vec(packed, "uint16", 16).bitcast("uint64").shuffle([0, 2, 1, 3]).bitcast("uint16")


def _narrow(x: Vec, dtype: str) -> Vec:
    if dtype == "bool":
        return x.to("mask").to("uint8")
    if dtype not in ("float16", "bfloat16"):
        return x.saturated(dtype) if x.is_float and not dtype.startswith("float") else x.to(dtype)
    x = _to_odd_float32(x)
    word = x.bitcast("uint32")
    if dtype == "bfloat16":
        return _high_halves(select(x.differs(x), 0x7FC00000, word + 0x7FFF + ((word >> 16) & 1)))
    if _HAS_FLOAT16:
        half = builders[-1].fptrunc(x.value, ir.HalfType() if x.lanes == 1 else ir.VectorType(ir.HalfType(), x.lanes))
        return Vec(builders[-1].bitcast(half, llvm_type("uint16", x.lanes)), "uint16", x.lanes)
    # Adding 0.5 leaves a subnormal's rounded bits at the bottom of the significand.
    subnormal = (abs(x) + 0.5).bitcast("uint32") - 0x3F000000
    normal = ((word & 0x7FFFFFFF) - (112 << 23) + 0xFFF + ((word >> 13) & 1)) >> 13
    magnitude = select(abs(x) < 2.0**-14, subnormal, select(abs(x) < 65520.0, normal, 0x7C00))
    return (select(x.differs(x), 0x7E00, magnitude) | (word >> 16) & 0x8000).to("uint16")


class Pointer:
    """An address and the dtype that lies there. Adding counts elements; `p[i]` reads or writes a scalar."""

    def __init__(self, value: Any, dtype: str) -> None:
        self.value, self.dtype = builders[-1].bitcast(value, _ADDRESS), dtype
        self.stored = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype)
        self.compute = "float32" if dtype.endswith("float16") else self.stored
        self.itemsize = _BITS[dtype] // 8
        self.has_masks = ("avx2" if self.itemsize >= 4 else "avx512bw") in FEATURES

    def __add__(self, elements: Operand) -> Pointer:
        return Pointer(builders[-1].gep(self._typed(1), [as_vec(elements).to("int64").value]), self.dtype)

    def __getitem__(self, index: Operand) -> Any:
        return _widen((self + index).read(1), self.dtype)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).write(_narrow(as_vec(value), self.dtype))

    def _typed(self, lanes: int) -> Any:
        return builders[-1].bitcast(self.value, llvm_type(self.stored, lanes).as_pointer())

    def viewed(self, dtype: str) -> Pointer:
        return Pointer(self.value, dtype)

    def read(self, lanes: int) -> Vec:
        """Bits as they are."""
        return Vec(builders[-1].load(self._typed(lanes), align=1), self.stored, lanes)

    def write(self, bits: Vec) -> None:
        builders[-1].store(bits.value, builders[-1].bitcast(self.value, bits.value.type.as_pointer()), align=1)

    def load(self, lanes: int = LANES) -> Vec:
        return _widen(self.read(lanes), self.dtype)

    def store(self, x: Vec) -> None:
        self.write(_narrow(x, self.dtype))

    def load_part(self, stop: Operand, stride: Operand = 1, fill: Operand = 0, start: Operand = 0) -> Vec:
        """Lane i is element i * stride if start <= i < stop, else `fill`. No other element is touched."""
        first, last, step = as_vec(start), as_vec(stop), as_vec(stride)

        def filler() -> Vec:
            return _narrow(as_vec(fill).to(self.compute), self.dtype).splat()

        def one_by_one() -> Vec:
            lanes = _on_stack(filler())
            _move_lanes(lanes, as_vec(1), self, step, first, last)
            return lanes.read(LANES)

        def masked() -> Vec:
            others = filler()
            name, keeps = f"llvm.masked.load.{others._suffix()}.p0", _lanes_between(first, last)
            return others.like(_call(name, others.value.type, self.value, ir.IntType(32)(1), keeps.value, others.value))

        def not_adjacent() -> Any:
            def every_other() -> Vec:
                return self.read(LANES).shuffle(
                    [*range(0, LANES, 2), *range(LANES + 1, 2 * LANES, 2)], (self + 15).read(LANES)
                )

            def spread() -> Any:
                return choose(whole & step.equals(2), every_other, one_by_one)

            def not_masked() -> Any:
                return choose(whole & step.equals(0), lambda: self.read(1).splat(), spread)

            return choose(step.equals(1), masked, not_masked) if self.has_masks else not_masked()

        whole = (first <= 0) & (last >= LANES)
        rare = not_adjacent if isinstance(stride, Vec) else masked if self.has_masks and stride == 1 else one_by_one
        return _widen(choose(whole & step.equals(1), lambda: self.read(LANES), rare), self.dtype)

    def store_part(self, x: Vec, stop: Operand, stride: Operand = 1) -> None:
        """Element i * stride becomes lane i, for i < stop."""
        bits, last, step = _narrow(x.splat(), self.dtype), as_vec(stop), as_vec(stride)
        adjacent = (last >= LANES) & step.equals(1)
        choose(
            adjacent,
            lambda: self.write(bits),
            lambda: _move_lanes(self, step, _on_stack(bits), as_vec(1), as_vec(0), last),
        )

    def stream(self, x: Vec) -> None:
        """Store whole cache lines past the cache, which saves reading them first. `end_streaming` must follow."""
        bits, builder = _narrow(x, self.dtype), builders[-1]
        store = builder.store(bits.value, self._typed(x.lanes), align=min(x.lanes * self.itemsize, LINE_BYTES))
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    def prefetch(self) -> None:
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        _call("llvm.prefetch.p0", ir.VoidType(), self.value, read, keep, data)

    # For the thread pool, on int64

    def atomic_load(self) -> Vec:
        return Vec(builders[-1].load_atomic(self._typed(1), "seq_cst", 8), "int64", 1)

    def atomic(self, operation: str, value: Operand) -> Vec:
        """Apply "add" or "xchg", and return the old value."""
        return Vec(builders[-1].atomic_rmw(operation, self._typed(1), as_vec(value).value, "seq_cst"), "int64", 1)


def _on_stack(x: Vec) -> Pointer:
    slot = Pointer(cgutils.alloca_once(builders[-1], x.value.type), x.dtype)
    slot.write(x)
    return slot


def _lanes_between(start: Vec, stop: Vec) -> Vec:
    first, last = (select(end > 0, select(end < LANES, end, LANES), 0) for end in (start, stop))
    return (lane_numbers("int32") >= first) & (lane_numbers("int32") < last)


def _move_lanes(dst: Pointer, dst_step: Vec, src: Pointer, src_step: Vec, start: Vec, stop: Vec) -> None:
    builder, word = builders[-1], f"uint{8 * src.itemsize}"
    first, last = select(start > 0, start, 0), select(stop < LANES, stop, LANES)
    with cgutils.for_range(builder, last.value, start=first.value) as loop:
        lane = Vec(loop.index, "int64", 1)
        # Atomic only so that LLVM leaves the loop alone: a memcpy call would spill the caller's vector registers.
        bits = builder.load_atomic((src + lane * src_step).viewed(word)._typed(1), "monotonic", src.itemsize)
        (dst + lane * dst_step).write(Vec(bits, word, 1))


def call_entry(address: Vec, block: Vec, start: Vec, stop: Vec, scratch: Pointer) -> None:
    """Call another kernel's entry point."""
    arguments = [builders[-1].inttoptr(block.value, _ADDRESS), start.value, stop.value, scratch.value]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builders[-1].call(builders[-1].inttoptr(address.value, signature.as_pointer()), arguments)


def address_of(pointer: Pointer) -> Vec:
    return Vec(builders[-1].ptrtoint(pointer.value, ir.IntType(64)), "int64", 1)


def end_streaming() -> None:
    """On x86, other threads may not see streamed stores until this."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        _call("llvm.x86.sse.sfence", ir.VoidType())


def spin_hint() -> None:
    """Tell the processor that this is a wait loop."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        _call("llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine().lower() in ("aarch64", "arm64"):
        _call("llvm.aarch64.hint", ir.VoidType(), ir.IntType(32)(1))


def yield_thread() -> None:
    _call("SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32))


def extreme(dtype: str, highest: bool) -> Vec:
    """The value of a compute type that every other is below, or above."""
    if dtype.startswith("float"):
        return constant(math.inf if highest else -math.inf, dtype)
    magnitude = 1 << (_BITS[dtype] - dtype.startswith("int"))
    return constant(magnitude - 1 if highest else -magnitude * dtype.startswith("int"), dtype)
