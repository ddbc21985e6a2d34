"""Memory. A `Pointer` knows its dtype, so loads widen half types to float32 and stores round once."""

from __future__ import annotations

from typing import Any, Final

from xnpy.kernels.cpu.language import dtypes, ir
from xnpy.kernels.cpu.language.control import choose, counting
from xnpy.kernels.cpu.language.encodings import ENCODINGS
from xnpy.kernels.cpu.language.vectors import Operand, Vec, as_vec, constant, lane_numbers, listed, select
from xnpy.kernels.cpu.target import LANES, LINE_BYTES


class Pointer:
    """An address and the dtype that lies there. Adding counts elements; `p[i]` reads or writes a scalar."""

    type: Final = "ptr"

    def __init__(self, name: str, dtype: str) -> None:
        self.name, self.dtype = name, dtype
        self.typed = f"ptr {name}"
        self._encoding = ENCODINGS[dtype]
        self.stored, self.compute = self._encoding.stored, self._encoding.compute
        self.itemsize = dtypes.BITS[self.stored] // 8

    def __str__(self) -> str:
        return f"a pointer to {self.dtype}"

    def __add__(self, elements: Operand) -> Pointer:
        offset = as_vec(elements)
        if offset.is_float or offset.lanes > 1:
            raise TypeError(f"an offset must be an integer, got {offset}")
        element, count = dtypes.llvm_type(self.stored), offset.to("int64")
        return Pointer(ir.compute(f"getelementptr {element}, {self.typed}, {count.typed}"), self.dtype)

    def __getitem__(self, index: Operand) -> Any:
        return (self + index).load(1)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        scalar = as_vec(value)
        if scalar.lanes > 1:
            raise TypeError(f"an element cannot hold {scalar}")
        (self + index).store(scalar)

    def __iter__(self) -> Any:
        raise TypeError("a pointer has no length, so it cannot be unpacked or looped over")

    def viewed(self, dtype: str) -> Pointer:
        return Pointer(self.name, dtype)

    def address(self) -> Any:
        return Vec(ir.compute(f"ptrtoint {self.typed} to i64"), "int64")

    def is_given(self) -> Any:
        """Callers pass the address 0 for an operand that is left out."""
        return self.address().differs(0)

    def read(self, lanes: int) -> Vec:
        """The stored bits, without decoding them."""
        return Vec(
            ir.compute(f"load {dtypes.llvm_type(self.stored, lanes)}, {self.typed}, align 1"), self.stored, lanes
        )

    def write(self, bits: Vec) -> None:
        ir.emit(f"store {bits.typed}, {self.typed}, align 1")

    def load(self, lanes: int = LANES) -> Vec:
        return self._encoding.decode(self.read(lanes))

    def store(self, x: Vec) -> None:
        self.write(self._encoding.encode(x))

    def load_part(self, stop: Operand, stride: Operand = 1, fill: Operand = 0, start: Operand = 0) -> Vec:
        """Lane i is element i * stride if start <= i < stop, else `fill`. Nothing is read beyond those."""
        part = _PartialRead(self, start, stop, stride, self._encoding.encode(as_vec(fill).to(self.compute)))
        return self._encoding.decode(part.read())

    def gather(self, offsets: Vec) -> Vec:
        """Lane i is the element at offset i. Plain loads are as fast as the instruction for it, or faster."""
        lanes = [(self + offsets.shuffle([i])).read(1) for i in range(offsets.lanes)]
        bits = lanes[0].splat(offsets.lanes)
        for i, lane in enumerate(lanes[1:], 1):
            bits = bits.like(ir.compute(f"insertelement {bits.typed}, {lane.typed}, i64 {i}"))
        return self._encoding.decode(bits)

    def store_part(self, stop: Operand, x: Vec, stride: Operand = 1) -> None:
        """Element i * stride becomes lane i, for i < stop."""
        bits = self._encoding.encode(x.splat())
        is_adjacent = _equals(stride, 1)

        def masked() -> None:
            name = f"llvm.masked.store.{dtypes.intrinsic_suffix(bits.dtype, LANES)}.p0"
            ir.call_external("void", name, bits, self, constant(1, "int32"), _lanes_between(0, stop))

        def one_by_one() -> None:
            _move_lanes(self, stride, on_stack(bits), 1, 0, stop)

        def part() -> None:
            # AVX2 has masked stores too, but they are very slow on some processors.
            choose(ir.target().has("avx512bw") and is_adjacent, masked, one_by_one, likely=False)

        choose(_both(stop >= LANES, is_adjacent), lambda: self.write(bits), part)

    def store_or_stream(self, x: Vec, streams: Vec) -> None:
        """Streaming writes whole cache lines past the cache, which saves reading them. `end_streaming` must follow."""
        bits, alignment = self._encoding.encode(x), min(x.lanes * self.itemsize, LINE_BYTES)
        streamed = f"store {bits.typed}, {self.typed}, align {alignment}, {ir.PAST_THE_CACHE}"
        choose(streams, lambda: ir.emit(streamed), lambda: self.write(bits), likely=False)

    def prefetch(self) -> None:
        for_reading, into_every_cache, as_data = (constant(flag, "int32") for flag in (0, 3, 1))
        ir.call_external("void", "llvm.prefetch.p0", self, for_reading, into_every_cache, as_data)

    def atomic_load(self) -> Any:
        """This and the next two work on an int64."""
        return Vec(ir.compute(f"load atomic i64, {self.typed} seq_cst, align 8"), "int64")

    def atomic_add(self, amount: Operand) -> Any:
        """Returns the old value."""
        return Vec(ir.compute(f"atomicrmw add {self.typed}, {as_vec(amount).typed} seq_cst"), "int64")

    def atomic_exchange(self, value: Operand) -> Any:
        """Returns the old value."""
        return Vec(ir.compute(f"atomicrmw xchg {self.typed}, {as_vec(value).typed} seq_cst"), "int64")


class _PartialRead:
    """The ways to read some lanes of a vector, each tried only where the faster ones before it do not apply."""

    def __init__(self, src: Pointer, start: Operand, stop: Operand, stride: Operand, fill: Vec) -> None:
        self.src, self.start, self.stop, self.stride, self.fill = src, start, stop, stride, fill
        self.is_whole = _both(start <= 0, stop >= LANES)

    def read(self) -> Vec:
        return choose(self._is_whole_with_stride(1), lambda: self.src.read(LANES), self._masked_or_slower)

    def _is_whole_with_stride(self, stride: int) -> Vec | bool:
        return _both(self.is_whole, _equals(self.stride, stride))

    def _masked_or_slower(self) -> Vec:
        suits = self._has_masks() and _equals(self.stride, 1)
        return choose(suits, self._masked, self._repeated_or_slower, likely=False)

    def _repeated_or_slower(self) -> Vec:
        return choose(self._is_whole_with_stride(0), self._repeated, self._alternate_or_slower, likely=False)

    def _alternate_or_slower(self) -> Vec:
        return choose(self._is_whole_with_stride(2), self._every_other, self._masked_alternate_or_slower, likely=False)

    def _masked_alternate_or_slower(self) -> Vec:
        suits = self._has_masks() and _equals(self.stride, 2)
        return choose(suits, self._masked_every_other, self._one_by_one, likely=False)

    def _has_masks(self) -> bool:
        return ir.target().has("avx2" if self.src.itemsize >= 4 else "avx512bw")

    def _masked(self) -> Vec:
        return self._read_where(self.src, _lanes_between(self.start, self.stop))

    def _masked_every_other(self) -> Vec:
        start, stop, halves = _clamped_to_lanes(self.start), _clamped_to_lanes(self.stop), []
        for first in (0, LANES):
            elements = listed(range(first, first + LANES), "int32")
            halves.append(self._read_where(self.src + first, (elements >= 2 * start) & (elements < 2 * stop - 1)))
        return halves[0].shuffle(range(0, 2 * LANES, 2), halves[1])

    def _read_where(self, src: Pointer, wanted: Vec) -> Vec:
        others = self.fill.splat()
        name, alignment = f"llvm.masked.load.{dtypes.intrinsic_suffix(others.dtype, LANES)}.p0", constant(1, "int32")
        return others.like(ir.call_external(others.type, name, src, alignment, wanted, others))

    def _repeated(self) -> Vec:
        return self.src.read(1).splat()

    def _every_other(self) -> Vec:
        # The second read starts one element early, so that it ends on the last element that is wanted.
        first, second = self.src.read(LANES), (self.src + (LANES - 1)).read(LANES)
        return first.shuffle([*range(0, LANES, 2), *range(LANES + 1, 2 * LANES, 2)], second)

    def _one_by_one(self) -> Vec:
        lanes = on_stack(self.fill.splat())
        _move_lanes(lanes, 1, self.src, self.stride, self.start, self.stop)
        return lanes.read(LANES)


def on_stack(x: Vec) -> Pointer:
    """A copy of the lanes in memory, where a loop can index them."""
    slot = Pointer(ir.current().new_slot(x.type), x.dtype)
    slot.write(x)
    return slot


def stack_words(count: int) -> Pointer:
    """Room for `count` int64s, for as long as the kernel or helper runs."""
    return Pointer(ir.current().new_slot(f"[{count} x i64]"), "int64")


def pointer_at(address: Operand, dtype: str) -> Pointer:
    return Pointer(ir.compute(f"inttoptr {as_vec(address).typed} to ptr"), dtype)


def _equals(value: Operand, number: int) -> Vec | bool:
    return value.equals(number) if isinstance(value, Vec) else value == number


def _both(first: Vec | bool, second: Vec | bool) -> Vec | bool:
    """`and`, settled while compiling where it can be, so that a branch which is never taken is not emitted."""
    if isinstance(first, bool):
        return first and second
    if isinstance(second, bool):
        return second and first
    return first & second


def _lanes_between(start: Operand, stop: Operand) -> Vec:
    numbers = lane_numbers("int32")
    return (numbers >= _clamped_to_lanes(start)) & (numbers < _clamped_to_lanes(stop))


def _clamped_to_lanes(lane: Operand) -> Operand:
    if not isinstance(lane, Vec):
        return min(max(lane, 0), LANES)
    return select(lane > 0, select(lane < LANES, lane, LANES), 0)


def _move_lanes(
    dst: Pointer, dst_step: Operand, src: Pointer, src_step: Operand, start: Operand, stop: Operand
) -> None:
    word = f"uint{8 * src.itemsize}"
    first = select(start > 0, start, 0) if isinstance(start, Vec) else max(start, 0)
    last = select(stop < LANES, stop, LANES) if isinstance(stop, Vec) else min(stop, LANES)
    with counting(first, last) as lane:
        element = src + lane * src_step
        # Atomic only so that LLVM leaves the loop alone: a memcpy call would spill the caller's vector registers.
        bits = ir.compute(f"load atomic {dtypes.llvm_type(word)}, {element.typed} monotonic, align {src.itemsize}")
        (dst + lane * dst_step).write(Vec(bits, word))
