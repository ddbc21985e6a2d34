"""Allocation, transfer, fill, copy and casts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Case, Within, call, label, out, require, scenario
from xnpy.conformance.cases.layouts import COUNTS, LONG
from xnpy.conformance.tolerance import narrow
from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOAT8S, Array, DType, float32, int8, int16, uint16
from xnpy.core.storage import spans_meet


def _sample(dtype: DType, random: data.Random, count: int) -> Array:
    return narrow(data.MIXED.draw(random, dtype, count), dtype)


def _same(got: Array, wanted: Array) -> bool:
    return got.dtype == wanted.dtype and got.shape == wanted.shape and got.tobytes() == wanted.tobytes()


def _fresh_buffers(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """Allocations have the dtype, length and owner that were asked for, and do not overlap."""
    buffers = [backend.alloc_uninit(dtype, count=count) for count in COUNTS]
    for count, buffer in zip(COUNTS, buffers, strict=True):
        require((buffer.dtype, buffer.length, buffer.readonly) == (dtype, count, False), f"got {buffer!r} for {count}")
        require(buffer.owner is backend, "the owner is not the backend that allocated it")
        meets = [spans_meet(buffer, 0, count, other, 0, other.length) for other in buffers if other is not buffer]
        require(not any(meets), "by their `space` and `byte_offset`, two live allocations overlap")


def _lengths(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """storage_len and storage_is_empty count elements."""
    for count in COUNTS:
        buffer = backend.alloc_uninit(dtype, count=count)
        require(backend.storage_len(buffer) == count, f"storage_len is {backend.storage_len(buffer)}, not {count}")
        require(backend.storage_is_empty(buffer) is (count == 0), f"storage_is_empty is wrong for {count} elements")


def _views_share_memory(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """A slice of a slice adds the offsets, shares memory, says where it lies, and outlives its base."""
    host = _sample(dtype, random, 100)
    whole = backend.from_numpy(host)
    part = backend.slice(backend.slice(whole, offset=3, count=90), offset=4, count=11)
    require((part.dtype, part.length) == (dtype, 11), f"got {part!r}")
    require(part.space == whole.space, "a view's `space` differs from its base's")
    require(part.byte_offset - whole.byte_offset == 7 * dtype.itemsize, "a view's `byte_offset` is wrong")
    require(backend.to_numpy(backend.slice(whole, offset=100, count=0)).shape == (0,), "an empty view is not empty")
    backend.fill(part, value=1, count=5)
    host[7:12] = 1
    require(_same(backend.to_numpy(whole), host), "a write through a view did not reach the same place in its base")
    del whole
    others = [backend.cst(dtype, value=0, count=100) for _ in range(4)]
    require(others and _same(backend.to_numpy(part), host[7:18]), "a view did not keep its memory alive")


def _writes_only_its_part(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """upload writes as many elements as the array has, and is done with the array when it returns."""
    for count in (0, 5, LONG):
        host, news = _sample(dtype, random, count + 20), _sample(dtype, random, count)
        whole = backend.from_numpy(host)
        host[3 : 3 + count] = news
        backend.upload(backend.slice(whole, offset=3, count=count + 10), news)
        news[:] = 0
        require(_same(backend.to_numpy(whole), host), f"wrong contents after an upload of {count} elements")


def _any_array_is_copied(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """from_numpy copies strided, read-only, empty and 0-d arrays in row-major order."""
    host = _sample(dtype, random, 60).reshape(6, 10)
    frozen = np.broadcast_to(host[0], (3, 10))
    for array in (host, host.T, host[::-2, 1::3], frozen, host[:0], host[2, 3, ...]):
        require(_same(backend.to_numpy(backend.from_numpy(array)), array.ravel()), f"wrong for strides {array.strides}")
    storage, wanted = backend.from_numpy(host), host.ravel().copy()
    host[:] = 0
    require(_same(backend.to_numpy(storage), wanted), "the storage shares memory with the array")


def _result_is_a_copy(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """to_numpy's array is the caller's: neither side sees the other's later writes."""
    host = _sample(dtype, random, 1025)
    storage = backend.from_numpy(host)
    backend.to_numpy(storage)[:] = 0
    earlier = backend.to_numpy(storage)
    backend.fill(storage, value=1, count=host.size)
    backend.synchronize()
    require(_same(earlier, host), "the array shares memory with the storage")


def _constants(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """cst allocates and fills."""
    for count in COUNTS:
        require(
            _same(backend.to_numpy(backend.cst(dtype, value=1, count=count)), np.ones(count, dtype.numpy)), f"{count=}"
        )


def _fill_values(dtype: DType) -> tuple[float, ...]:
    if not dtype.is_float:
        return tuple(sorted({0, 1, dtype.integer_range[0], dtype.integer_range[-1]}))
    # The last two lie just past a tie of each half type, which a detour through float32 would lose.
    return (-0.0, 0.1, math.nan, -math.inf, 1e39, 1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11 + 2.0**-40)


def _near_ties(random: data.Random, dtype: DType, count: int) -> Array:
    """Values at and just around the ties of every float type."""
    precision, nudge = random.choice([8, 11, 24], count), random.integers(-1, 2, count)
    if dtype.is_float:
        ties = 1 + (2 * random.integers(0, 100, count) + 1) * 2.0**-precision + nudge * 2.0 ** (1 - dtype.precision)
        return np.asarray(ties * random.choice([-1, 1], count) * 2.0 ** random.integers(-26, 17, count))
    top = random.integers(0, dtype.precision, count)
    ties = (1 << top) + ((2 * random.integers(0, 4, count) + 1) << np.maximum(top - precision, 0)) + nudge
    return np.asarray(ties * random.choice([-1, 1] if dtype.category == "signed" else [1], count))


def _every_tie_of(float8: DType) -> data.Data:
    """The points halfway between a float8's values and past its largest, and their neighbours in the buffer's dtype."""

    def draw(random: data.Random, dtype: DType, count: int) -> Array:
        values = np.arange(128, dtype=np.uint8).view(float8.numpy).astype(np.float64)
        values = values[np.isfinite(values)]
        steps = np.diff(values, append=2 * values[-1] - values[-2])
        ties, nudges = np.outer(values + steps / 2, [1, -1]).reshape(-1, 1), np.array([-1, 0, 1])
        if dtype.is_float:
            return np.resize(ties * (1 + nudges * 2.0 ** (1 - dtype.precision)), count)
        return np.resize((ties + nudges).astype(np.int64), count)

    return data.Data(f"ties of {float8}", draw)


def _limits(*widths: int) -> data.Data:
    nudges = (-1024, -128, -1, -0.5, 0, 1)
    return data.values(*(sign * (2.0**bits + nudge) for bits in widths for nudge in nudges for sign in (1, -1)))


def _casts(dtype: DType) -> Iterator[Case]:
    ties = _every_tie_of(dtype) if dtype in FLOAT8S else data.Data("near ties", _near_ties)
    limits = _limits(0, 7, 8, 15, 16, 31, 32) if dtype in (int8, int16, uint16) else _limits(0, 8, 31, 32, 63, 64)
    for source_dtype in DType:
        recipes = {"edges": data.MIXED, "ties": ties} | ({"limits": limits} if source_dtype.is_float else {})
        if source_dtype in FLOAT8S:
            recipes["every-value"] = data.BITS
        for shift, (name, recipe) in enumerate(recipes.items()):
            buffers = out(dtype, 1030, shift // 2), Buffer(source_dtype, 1030, recipe, shift)
            yield call("to_dtype", dtype, f"from-{source_dtype},{name}", *buffers, count=1025)


def cases() -> Iterator[Case]:
    for dtype in DType:
        yield scenario("alloc_uninit", dtype, _fresh_buffers)
        yield scenario("storage_len", dtype, _lengths)
        yield scenario("storage_is_empty", dtype, _lengths)
        yield scenario("slice", dtype, _views_share_memory)
        yield scenario("upload", dtype, _writes_only_its_part)
        yield scenario("from_numpy", dtype, _any_array_is_copied)
        yield scenario("to_numpy", dtype, _result_is_a_copy)
        yield scenario("cst", dtype, _constants)
        for value in _fill_values(dtype):
            yield call("fill", dtype, label(value=value), out(dtype, 40, 1), value=value, count=37)
        for shift, count in enumerate((*COUNTS, LONG)):
            yield call("fill", dtype, label(count=count), out(dtype, count + 2, shift), value=1, count=count)
            source = Buffer(dtype, count + 3, data.MIXED, shift % 2)
            yield call("copy", dtype, label(count=count), out(dtype, count + 2, shift % 3), source, count=count)
        yield call("copy", dtype, "onto-itself", Buffer(dtype, 9), Within(0), count=9)
        yield call("copy", dtype, "adjacent", Buffer(dtype, 18), Within(0, 9), count=9)
        yield from _casts(dtype)
        if dtype.is_float:
            yield call(
                "to_dtype",
                float32,
                f"from-{dtype},bits",
                out(float32, 65536),
                Buffer(dtype, 65536, data.BITS),
                count=65536,
            )
            yield call(
                "to_dtype", dtype, "from-float32,long", out(dtype, LONG), Buffer(float32, LONG, data.BITS), count=LONG
            )
