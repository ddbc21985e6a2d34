"""Stories in which a call has a past: a backend's caches and tuned paths must never show in a result."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np

from xnpy.conformance.case import Buffer, Call, Case, Within, require, story
from xnpy.conformance.cases.choices import stable_hash
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.gemm import product
from xnpy.conformance.cases.quantized import packed_product
from xnpy.conformance.cases.typical import Typical
from xnpy.conformance.cases.writers import WRITERS, Writer, by_copy, by_upload, recorded
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Key, Operands, draw, poison, require_close
from xnpy.conformance.origins import origin
from xnpy.core.backend import Backend
from xnpy.core.dtypes import bfloat16, float16, float32

_CALLS_TO_WARM: Final = 12
"""A cache may wait for a few uses before it keeps something."""
_FEWEST_REPEATS: Final = 70
_MOST_REPEATS: Final = 1030
_ELEMENTS_TO_REPEAT: Final = 20_000_000


def _how_often(backend: Backend[Any], case: Call, calls: int) -> int:
    """A default keeps no state, and the ops that it is made of have their own cases."""
    return calls if origin(backend, case.op) == "own" else 2


def _calls(operands: Operands, count: int) -> Iterator[int]:
    """Makes the call so many times, each on the destinations as they are now, and yields its number."""
    backend, destinations = operands.backend, [operands.placed[index] for index in range(operands.case.writes)]
    originals = [backend.from_numpy(each.known) for each in destinations]
    for number in range(1, count + 1):
        for placed, original in zip(destinations, originals, strict=True):
            backend.copy(placed.whole, original, count=original.length)
        operands.call()
        yield number


def _warm(operands: Operands) -> None:
    list(_calls(operands, _how_often(operands.backend, operands.case, _CALLS_TO_WARM)))
    operands.read_back()


def _inputs(case: Call) -> list[Key]:
    return [key for key, spec in case.by_key.items() if isinstance(spec, Buffer) and spec.data]


def _new_inputs(operands: Operands, random: Random, writer: Writer, keys: Sequence[Key] = ()) -> Callable[[], None]:
    """Prepares a write of other values to these inputs, or to all. Preparing must not be what empties a cache."""
    contents = draw(operands.case, random, keys or _inputs(operands.case))
    writes = [writer(operands.backend, operands.placed[key], new) for key, new in contents.items() if new is not None]

    def write_all() -> None:
        for write in writes:
            write()

    return write_all


def _rewritten(backend: Backend[Any], case: Call, random: Random) -> None:
    """The call is made a few times, and again after its inputs have been written to, in each of several ways."""
    operands, keys = Operands(backend, case, draw(case, random)), _inputs(case)
    steps = [(f"after {way}", writer, keys) for way, writer in WRITERS.items()]
    steps += [(f"after a copy to argument {key} alone", by_copy, [key]) for key in keys if len(keys) > 1]
    for when, writer, changed in steps:
        write = _new_inputs(operands, random, writer, changed)
        _warm(operands)
        write()
        operands.check(when)


def _reallocated(backend: Backend[Any], case: Call, random: Random) -> None:
    """Each input is dropped and made anew with other values, so that it may get the address of the old one."""
    operands = Operands(backend, case, draw(case, random), is_bare=True)
    for how in ("from_numpy", "alloc_uninit and copy", "alloc_uninit and upload"):
        contents = {key: new for key, new in draw(case, random, _inputs(case)).items() if new is not None}
        staged = {key: backend.from_numpy(new) for key, new in contents.items() if "copy" in how}
        _warm(operands)
        del operands.arguments
        for key, new in contents.items():
            placed, dtype = operands.placed[key], operands.placed[key].storage.dtype
            del placed.whole, placed.storage
            storage = backend.from_numpy(new) if how == "from_numpy" else backend.alloc_uninit(dtype, count=new.size)
            if how != "from_numpy":
                backend.copy(storage, staged[key], count=new.size) if staged else backend.upload(storage, new)
            placed.whole, placed.storage, placed.known = storage, storage, new
        operands.check(f"on new buffers from {how}")


def _repeat(operands: Operands, count: int) -> None:
    calls = _calls(operands, count)
    expected = operands.check("in the first call", functools.partial(next, calls))
    firsts = [operands.placed[index].known.tobytes() for index in range(len(expected))]
    for number in calls:
        for placed, first, wanted in zip(operands.placed.values(), firsts, expected, strict=False):
            if (got := operands.backend.to_numpy(placed.whole)).tobytes() != first:
                require_close(got[placed.inside], wanted, placed.whole.dtype, f"in call {number}: ")
                require(not operands.case.is_repeatable, f"call {number} gave other bits than the first")
    operands.read_back()


def _repeated(
    backend: Backend[Any], case: Call, random: Random, calls: int, variants: Sequence[Mapping[str, Any]] = ()
) -> None:
    """One call is made many times. Then come the same sizes with other values, other options and other buffers."""
    operands = Operands(backend, case, draw(case, random), is_bare=True)
    write, calls = _new_inputs(operands, random, by_copy), _how_often(backend, case, calls)
    _repeat(operands, calls)
    write()
    operands.check(f"with other values after {calls} calls")
    for options in (*variants, *[case.options] * bool(variants)):
        changes = ", ".join(f"{name}={value}" for name, value in options.items() if value != case.options.get(name))
        operands.check(f"on the same buffers with {changes or 'the first options again'}", options=options)
    shifted = [dataclasses.replace(x, shift=x.shift + 1) if isinstance(x, Buffer) else x for x in case.arguments]
    misaligned = dataclasses.replace(case, arguments=tuple(shifted))
    Operands(backend, misaligned, draw(case, random), turn=1).check(f"on misaligned buffers after {calls} calls")


def _replayed(backend: Backend[Any], case: Call, random: Random, replays: int) -> None:
    """The call is captured. Before each replay every input changes, positions too, and other calls are made."""
    ours, other = (Operands(backend, case, draw(case, random), turn) for turn in (0, 1))
    replay, other_replay = recorded(backend, ours.call), recorded(backend, other.call)
    ours.check_untouched("capturing wrote to a buffer")
    for number in range(1, replays + 1):
        for key in range(case.writes):
            placed = ours.placed[key]
            by_upload(backend, placed, poison(placed.whole.dtype, placed.values.size))()
        _new_inputs(ours, random, (by_copy, by_upload)[number % 2])()
        if number % 2:
            other_replay()
        else:
            other.call()
            backend.release_memory()
        # A replay that uses memory which it no longer holds is likely to meet these.
        litter = Operands(backend, case, dict.fromkeys(ours.placed))
        ours.check(f"in replay {number}", replay)
        litter.check_untouched(f"replay {number} wrote to memory that was allocated after the capture")


def _readers(case: Call, count: int) -> list[Call]:
    """Products whose weight, argument 2, has room for `count` elements of the op's result."""
    if case.op == "quantize":
        return [packed_product(case.options["format"], float32, "", (m, 128, 256)) for m in (1, 24)]
    n = max(count // 128 + 1, 256)
    convolution = convolve("conv2d", float32, "", channels=(128, n, 1), size=(3, 3), kernel=(1, 1), batch=1)
    return [*(product(float32, (1, m, n, 128), "dense", "transposed") for m in (1, 24)), convolution]


def _into_a_weight(backend: Backend[Any], case: Call, random: Random, index: int) -> None:
    writer = Operands(backend, case, draw(case, random))
    count = writer.arguments[index].length
    for reading in _readers(case, count):
        reader = Operands(backend, reading, draw(reading, random), is_bare=True)
        weight = reader.placed[2]
        writer.arguments[index] = backend.slice(weight.storage, offset=0, count=count)
        _warm(reader)
        writer.call()
        weight.read_back("the weight", slice(count))
        reader.check(f"{reading.op} with the weight as destination {index}")


def _feeds_products(backend: Backend[Any], case: Call, random: Random) -> None:
    """Each destination in turn is a weight that products have used, and the next product must see the write."""
    for index, spec in enumerate(case.arguments[: case.writes]):
        if isinstance(spec, Buffer) and (spec.dtype is float32 or case.op == "quantize"):
            _into_a_weight(backend, case, random, index)


def _can_write_a_weight(case: Call) -> bool:
    is_in_place = any(isinstance(each, Within) for each in case.arguments)
    is_float32 = getattr(case.arguments[0], "dtype", None) is float32
    return case.dtype is float32 and not is_in_place and (is_float32 or case.op == "quantize")


def _is_sampled(case: Call) -> bool:
    """One in twelve of the small calls, for their odd layouts and options. No other case has a say in the choice."""
    is_eligible = case.dtype in (float32, float16, bfloat16) and not case.raises and 100 < case.size < 30_000
    return is_eligible and stable_hash(case.id) % 12 == 0


def cases(typical: Sequence[Typical], ordinary: Sequence[Case]) -> Iterator[Case]:
    writers: dict[str, Call] = {}
    for case, variants in typical:
        most = _MOST_REPEATS if case.dtype is float32 else _MOST_REPEATS // 4
        yield story(_repeated, case, int(np.clip(_ELEMENTS_TO_REPEAT // case.size, _FEWEST_REPEATS, most)), variants)
        yield story(_replayed, case, 4)
        if _inputs(case):
            yield from map(functools.partial(story, about=case), (_rewritten, _reallocated))
        if _can_write_a_weight(case):
            writers.setdefault(case.op, case)
    yield from (story(_feeds_products, case) for case in writers.values())
    for sampled in ordinary:
        if isinstance(sampled, Call) and _is_sampled(sampled):
            yield story(_repeated, sampled, _FEWEST_REPEATS)
            yield story(_replayed, sampled, 2)
