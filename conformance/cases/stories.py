"""What the stories about a call's past have in common."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

from xnpy.conformance.case import Buffer, Call
from xnpy.conformance.cases.choices import MODEL_DTYPES, stable_hash
from xnpy.conformance.cases.writers import Writer
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Key, Operands, draw
from xnpy.conformance.origins import origin
from xnpy.core.backend import Backend
from xnpy.core.dtypes import float32

WITH_A_WEIGHT: Final = (
    "gemm", "scaled_gemm", "quantized_gemm", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d",
)  # fmt: skip
"""The ops whose argument 2 is a weight."""
_CALLS_TO_WARM: Final = 12
"""A cache may wait for a few uses before it keeps something."""
FEWEST_REPEATS: Final = 70
_MOST_REPEATS: Final = 1030
_ELEMENTS_TO_REPEAT: Final = 20_000_000


def how_often(backend: Backend[Any], case: Call, calls: int) -> int:
    """`calls` for the backend's own code, and 2 for a default, which keeps no state and is made of checked ops."""
    return calls if origin(backend, case.op) == "own" else 2


def calls_of(operands: Operands, count: int) -> Iterator[int]:
    """Make the call `count` times, restoring the destinations before each, and yield the number of each call."""
    backend, destinations = operands.backend, [operands.placed[index] for index in range(operands.case.writes)]
    originals = [backend.from_numpy(each.known) for each in destinations]
    for number in range(1, count + 1):
        for placed, original in zip(destinations, originals, strict=True):
            backend.copy(placed.whole, original, count=original.length)
        operands.call()
        yield number


def use(operands: Operands) -> None:
    """Make the call often enough for a cache to keep something. Nothing is read back."""
    list(calls_of(operands, how_often(operands.backend, operands.case, _CALLS_TO_WARM)))


def warm(operands: Operands) -> None:
    """`use`, and then read the buffers back."""
    use(operands)
    operands.read_back()


def inputs_of(case: Call) -> list[Key]:
    return [key for key, spec in case.by_key.items() if isinstance(spec, Buffer) and spec.data]


def in_turn(*steps: Callable[[], None]) -> None:
    for step in steps:
        step()


def new_inputs(
    operands: Operands, random: Random, writer: Writer, keys: Sequence[Key] = (), device: Backend[Any] | None = None
) -> Callable[[], None]:
    """A function that writes other values to the inputs in `keys`, or to all.

    The values are staged now. Staging them later could itself empty a cache, and hide that the write does not.
    """
    contents = draw(operands.case, random, keys or inputs_of(operands.case))
    backend = device or operands.backend
    writes = [writer(backend, operands.placed[key], new) for key, new in contents.items() if new is not None]
    return functools.partial(in_turn, *writes)


def is_quick(case: Call) -> bool:
    """Whether it is small enough for the stories that need many sets of its buffers, or many calls."""
    return case.size < 200_000


def is_sampled(case: Call) -> bool:
    """Picks one in twelve small calls, for their odd layouts and options. By id, so that new cases change no pick."""
    is_eligible = case.dtype in MODEL_DTYPES and not case.raises and 100 < case.size < 30_000
    return is_eligible and stable_hash(case.id) % 12 == 0


def repeats_for(case: Call) -> int:
    """How often to repeat the call: fewer times for a large one, to bound the time."""
    most = _MOST_REPEATS if case.dtype is float32 else _MOST_REPEATS // 4
    return min(max(_ELEMENTS_TO_REPEAT // case.size, FEWEST_REPEATS), most)
