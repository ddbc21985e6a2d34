"""The largest values, or all in ascending order, of each line along the middle axis of (outer, dim, inner).

The sort is stable. An entry is two words: a key that rises as the value falls, and the value's position.
"""

from typing import Any

from xnpy.kernels.cpu.lanes import splat
from xnpy.kernels.cpu.language import (
    Data,
    Int64s,
    Pointer,
    Vec,
    as_vec,
    extreme,
    helper,
    kernel,
    select,
    stack_words,
    trailing_zeros,
)
from xnpy.kernels.cpu.target import LANES

_FEW_ENTRIES, _FEW_KEPT = 64, 24
"""With at most this many entries, or this many to keep, an insertion sort is faster than a radix sort."""
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


def _key(x: Vec) -> Any:
    """All NaNs get one key, as do both zeros. The low bits of a widened half stay 0, so their passes are skipped."""
    word, sign = f"uint{x.bits}", 1 << x.bits - 1
    if x.is_float:
        above_infinity = sign - (sign >> 15)
        magnitude = select(x.equals(x), abs(x).bitcast(word), above_infinity)
        return (sign - select(x < 0, -magnitude, magnitude)).to("uint64")
    return (extreme(x.dtype, highest=True) - x).bitcast(word).to("uint64")


def _key_bits(src: Pointer) -> int:
    return 32 if src.compute == "float32" else 8 * src.itemsize


def _digit(entry: Pointer, shift: int) -> Any:
    return ((entry[0] >> as_vec(shift).to("uint64")) & _DIGITS - 1).to("int64")


def _put(entry: Pointer, x: Vec, position: int, inverted_bits: int = 0) -> None:
    entry[0], entry[1] = _key(x) ^ as_vec(inverted_bits).to("uint64"), position


def _position(entry: Pointer) -> Any:
    return entry.viewed("int64")[1]


def _outranks(x: Vec, lowest: Vec) -> Any:
    """Whether x is larger, or NaN. `lowest` must not be NaN."""
    return (x > lowest) | x.differs(x)


def _bit_for_each(lanes: Vec) -> Any:
    return lanes.bitcast(f"uint{LANES}").to("int64")


def _move(dst: Pointer, src: Pointer) -> None:
    dst.write(src.read(2))


@helper
def _insert_each(entries: Pointer, count: int, k: int, held: Pointer) -> None:
    """An insertion sort that keeps only the first k entries."""
    for i in range(2, 2 * count, 2):
        place = min(i, 2 * k)
        _move(held, entries + i)
        while place > 0 and entries[place - 2] > held[0]:
            _move(entries + place, entries + (place - 2))
            place -= 2
        _move(entries + place, held)


@helper
def _sort(entries: Pointer, spare: Pointer, count: int, k: int, bits: int) -> tuple[Pointer, Pointer]:
    """Sort the first k entries into place. Gives the buffer that then holds them, and the other one."""
    if count <= _FEW_ENTRIES or k <= _FEW_KEPT:
        _insert_each(entries, count, k, spare)
        return entries, spare
    places = stack_words(_DIGITS)
    for shift in range(0, bits, _DIGIT_BITS):
        for digit in range(0, _DIGITS, LANES):
            (places + digit).store(splat(places, 0))
        for i in range(0, 2 * count, 2):
            places[_digit(entries + i, shift)] += 2
        if places[_digit(entries, shift)] == 2 * count:
            continue
        place = 0
        for digit in range(_DIGITS):
            place, places[digit] = place + places[digit], place
        for i in range(0, 2 * count, 2):
            digit = _digit(entries + i, shift)
            place = places[digit]
            _move(spare + place, entries + i)
            places[digit] = place + 2
        entries, spare = spare, entries
    return entries, spare


@kernel
def top_k(
    start: int,
    stop: int,
    scratch: Pointer,
    values: Data,
    indices: Int64s,
    src: Data,
    memory: Int64s,
    outer: int,
    dim: int,
    inner: int,
    k: int,
    room: int,
    length: int,
    is_ascending: int,
) -> None:
    """A work item is `length` lines. If it `is_ascending`, k is the whole line.

    Values that outrank the k-th so far are collected, and sorted in whenever `room` entries are nearly full. So the
    time is linear in any order of values. `room` is the whole line, or at least k and two vectors. Twice that many
    entries lie in scratch, or for each item in `memory` if that is given.
    """
    entries = (memory + start * 4 * room).viewed("uint64") if memory.is_given() else scratch.viewed("uint64")
    spare = entries + 2 * room
    for line in range(start * length, min(stop * length, outer * inner)):
        block, column = divmod(line, inner)
        x, first = src + (block * dim * inner + column), block * k * inner + column
        seen = count = dim if room == dim else room - 2 * LANES
        for i in range(count):
            _put(entries + 2 * i, x[i * inner], i, -is_ascending)
        entries, spare = _sort(entries, spare, count, k, _key_bits(src))
        lowest = x[_position(entries + 2 * (k - 1)) * inner]
        while seen < dim and lowest == lowest:
            count = k
            while seen < dim and count + LANES <= room:
                found = _bit_for_each(_outranks((x + seen * inner).load_part(dim - seen, inner, lowest), lowest))
                while found:
                    i = seen + trailing_zeros(found)
                    _put(entries + 2 * count, x[i * inner], i)
                    count, found = count + 1, found & found - 1
                seen += LANES
            entries, spare = _sort(entries, spare, count, k, _key_bits(src))
            lowest = x[_position(entries + 2 * (k - 1)) * inner]
        for i in range(k):
            position = _position(entries + 2 * i)
            values[first + i * inner], indices[first + i * inner] = x[position * inner], position
