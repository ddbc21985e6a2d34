"""Stories in which a call has a past: a backend's caches and tuned paths must never show in a result."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Within, require, story
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.gemm import product
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.quantized import packed_product
from xnpy.conformance.cases.sharing import second_instance
from xnpy.conformance.cases.stories import (
    FEWEST_REPEATS,
    WITH_A_WEIGHT,
    calls_of,
    how_often,
    in_turn,
    inputs_of,
    is_quick,
    is_sampled,
    new_inputs,
    repeats_for,
    use,
    warm,
)
from xnpy.conformance.cases.typical import Typical
from xnpy.conformance.cases.writers import WRITERS, by_copy, by_upload, second_view
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw, require_close
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, bfloat16, float32
from xnpy.core.formats import BLOCK_FORMATS

_WITH_A_TABLE: Final = ("rms_norm", "layer_norm", "add_rms_norm", "rope", "rope_i", "rope_and_cache", "fused_product")
_MANY_WEIGHTS: Final = 300


def _rewritten(backend: Backend[Any], case: Call, random: Random) -> None:
    """The call is made a few times, and again after its inputs have been written to, in each of several ways."""
    operands, keys = Operands(backend, case, draw(case, random)), inputs_of(case)
    steps = [(f"after {way}", writer, keys) for way, writer in WRITERS.items()]
    steps += [(f"after a copy to argument {key} alone", by_copy, [key]) for key in keys if len(keys) > 1]
    for when, writer, changed in steps:
        write = new_inputs(operands, random, writer, changed)
        warm(operands)
        write()
        operands.check(when)
    # A cache whose checksum ignores the order will miss this write.
    floats = [operands.placed[key] for key in keys if operands.placed[key].storage.dtype is case.dtype]
    reversals = [by_copy(backend, each, each.values[::-1].copy()) for each in floats]
    warm(operands)
    in_turn(*reversals)
    operands.check("after their values have changed places")
    # Memory that is read-only here, such as a mapped file or another library's array, may change all the same.
    for index, key in enumerate(case.by_key):
        if key in keys and case.writes <= index < len(case.arguments):
            operands.arguments[index] = second_view(backend, operands.placed[key].storage)
            operands.arguments[index].readonly = True
    write = new_inputs(operands, random, by_upload)
    warm(operands)
    write()
    operands.check("after a write to the memory of read-only sources")


def _written_by_another_instance(backend: Backend[Any], case: Call, random: Random) -> None:
    """The call is made a few times, and again after a second instance of the backend has written to its inputs."""
    operands, other = Operands(backend, case, draw(case, random)), second_instance(backend)
    for way, writer in (("an upload", by_upload), ("a copy", by_copy)):
        write = new_inputs(operands, random, writer, device=other)
        warm(operands)
        write()
        operands.check(f"after {way}")


def _among_many_weights(backend: Backend[Any], case: Call, random: Random) -> None:
    """The call is made with hundreds of weights in turn, three times over, as in a model that a cache cannot hold."""
    operands = Operands(backend, case, draw(case, random), is_bare=True)
    dst, weight, count = operands.placed[0], operands.placed[2], how_often(backend, case, _MANY_WEIGHTS)
    # Whole blocks are moved, so that each weight is valid and differs from the others.
    step = BLOCK_FORMATS[case.options["format"]].block_bytes if "format" in case.options else 1
    values, firsts = weight.known, dict[int, bytes]()
    weights = [backend.from_numpy(np.roll(values, step * turn)) for turn in range(count)]
    for number in (*range(count), *range(count), *reversed(range(count))):
        operands.arguments[2] = weights[number]
        operands.call()
        got = backend.to_numpy(dst.whole).tobytes()
        require(firsts.setdefault(number, got) == got, f"weight {number} of {count} gave another result than before")
    weight.whole = weights[0]
    operands.read_back()
    operands.check("with the first weight again")


def _renewal(operands: Operands, random: Random, how: str) -> Callable[[], None]:
    """A function that drops and remakes each input. The values are drawn now, so that they take no freed memory."""
    backend, drawn = operands.backend, draw(operands.case, random, inputs_of(operands.case))
    contents = {key: new for key, new in drawn.items() if new is not None}
    staged = {key: backend.from_numpy(new) for key, new in contents.items() if "copy" in how}

    def renew() -> None:
        operands.forget_arguments()
        for key, new in contents.items():
            placed, dtype = operands.placed[key], operands.placed[key].storage.dtype
            del placed.whole, placed.storage
            storage = backend.from_numpy(new) if how == "from_numpy" else backend.alloc_uninit(dtype, count=new.size)
            if how != "from_numpy":
                backend.copy(storage, staged[key], count=new.size) if staged else backend.upload(storage, new)
            placed.whole, placed.storage, placed.known = storage, storage, new

    return renew


def _reallocated(backend: Backend[Any], case: Call, random: Random) -> None:
    """Each input is dropped and made anew with other values, so that it gets the address of the old one."""
    operands = Operands(backend, case, draw(case, random), is_bare=True)
    for how in ("from_numpy", "alloc_uninit and copy", "alloc_uninit and upload"):
        with_old_values, with_new_values = _renewal(operands, random, how), _renewal(operands, random, how)
        # An allocator such as malloc may move a buffer to a better gap the first time, and reuse that address later.
        with_old_values()
        use(operands)
        with_new_values()
        operands.read_back()
        operands.check(f"on new buffers from {how}")


def _repeat(operands: Operands, count: int) -> None:
    calls = calls_of(operands, count)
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
    write, calls = new_inputs(operands, random, by_copy), how_often(backend, case, calls)
    _repeat(operands, calls)
    write()
    operands.check(f"with other values after {calls} calls")
    for options in (*variants, *[case.options] * bool(variants)):
        changes = ", ".join(f"{name}={value}" for name, value in options.items() if value != case.options.get(name))
        operands.check(f"on the same buffers with {changes or 'the first options again'}", options=options)
    shifted = [dataclasses.replace(x, shift=x.shift + 1) if isinstance(x, Buffer) else x for x in case.arguments]
    misaligned = dataclasses.replace(case, arguments=tuple(shifted))
    Operands(backend, misaligned, draw(case, random), turn=1).check(f"on misaligned buffers after {calls} calls")


def _readers(case: Call, count: int) -> list[Call]:
    """Calls whose weight, argument 2, has room for `count` elements of the op's result."""
    if case.op == "quantize":
        return [packed_product(case.options["format"], case.dtype, "", (m, 128, 256)) for m in (1, 24)]
    n, norm = max(count // 128 + 1, 256), row_op("rms_norm", case.dtype, "", 1, count, data.TYPICAL)
    products = [product(case.dtype, (1, m, n, 128), "dense", "transposed") for m in (1, 24)]
    convolution = convolve("conv2d", case.dtype, "", channels=(128, n, 1), size=(3, 3), kernel=(1, 1), batch=1)
    return [*products, convolution, norm] if case.dtype is float32 else [products[0], norm]


def _into_a_weight(backend: Backend[Any], case: Call, random: Random, index: int) -> None:
    writer = Operands(backend, case, draw(case, random))
    count = writer.arguments[index].length
    for reading in _readers(case, count):
        reader = Operands(backend, reading, draw(reading, random), is_bare=True)
        weight = reader.placed[2]
        writer.arguments[index] = backend.slice(weight.storage, offset=0, count=count)
        warm(reader)
        writer.call()
        weight.read_back("the weight", slice(count))
        reader.check(f"{reading.op} with the weight as destination {index}")


def _feeds_products(backend: Backend[Any], case: Call, random: Random) -> None:
    """Each destination in turn is a weight that a product or a norm has used, and its next call must see the write."""
    for index, spec in enumerate(case.arguments[: case.writes]):
        if isinstance(spec, Buffer) and (spec.dtype is case.dtype or case.op == "quantize"):
            _into_a_weight(backend, case, random, index)


def _can_write_a_weight(case: Call) -> bool:
    is_in_place = any(isinstance(each, Within) for each in case.arguments)
    keeps_dtype = getattr(case.arguments[0], "dtype", None) is case.dtype
    return case.dtype in (float32, bfloat16) and not is_in_place and (keeps_dtype or case.op == "quantize")


def cases(typical: Sequence[Typical], ordinary: Sequence[Case]) -> Iterator[Case]:
    writers: dict[tuple[str, DType], Call] = {}
    for case, variants in typical:
        yield story(_repeated, case, repeats_for(case), variants)
        if inputs_of(case):
            yield from map(functools.partial(story, about=case), (_rewritten, _reallocated))
        if _can_write_a_weight(case):
            writers.setdefault((case.op, case.dtype), case)
        if case.op in (*WITH_A_WEIGHT, *_WITH_A_TABLE) and is_quick(case):
            yield story(_written_by_another_instance, case)
            if case.op in WITH_A_WEIGHT and case.id.endswith(("typical", "typical-token")):
                yield story(_among_many_weights, case)
    yield from (story(_feeds_products, case) for case in writers.values())
    yield from (story(_repeated, x, FEWEST_REPEATS) for x in ordinary if isinstance(x, Call) and is_sampled(x))
