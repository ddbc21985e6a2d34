"""The steps of an LSTM or a GRU. Each is a product and a program.

They are too small to hide Python's time, so they run in rounds on fixed buffers, and a round that recurs is captured.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, NamedTuple

from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType
from xnpy.core.hooks import this_thread
from xnpy.core.layout import Layout, dense
from xnpy.core.plans import Gemm
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import Program
from xnpy.core.storage import S
from xnpy.tensor import Tensor
from xnpy.tensor.creation import empty

LSTM_GATES: Final = 4
GRU_GATES: Final = 3

_ROUND: Final = 16
_ROUNDS_BEFORE_CAPTURE: Final = 8
"""A capture takes about as long as so many plain rounds."""


class RecurrentWeights(NamedTuple, Generic[S]):
    """The weights of one layer of an `LSTM` or a `GRU` in one direction, with PyTorch's names and order of gates.

    In the shapes, `gates` is 4 for an LSTM and 3 for a GRU, and `out` is `hidden` unless there is a projection.
    """

    weight_ih: Tensor[S]
    """The weight for the input, of shape `(gates * hidden, in)`."""
    weight_hh: Tensor[S]
    """The weight for the state `h`, of shape `(gates * hidden, out)`."""
    bias_ih: Tensor[S] | None = None
    """The bias for the input, of shape `(gates * hidden,)`."""
    bias_hh: Tensor[S] | None = None
    """The bias for the state `h`, of shape `(gates * hidden,)`."""
    weight_hr: Tensor[S] | None = None
    """An LSTM's projection, of shape `(out, hidden)`."""


@functools.cache
def _step_program(gates: int, dtype: DType, has_bias: bool) -> Program:
    """One step after its products. It stores the new h, and an LSTM's new c.

    It loads each gate's part from the input, from the state and from the bias, and then the old c, or a GRU's old h.
    """
    builder = Builder()
    inputs, states = ([builder.load(dtype) for _ in range(gates)] for _ in range(2))
    states, old = [state + builder.load(dtype) if has_bias else state for state in states], builder.load(dtype)
    first, second = ((inputs[i] + states[i]).apply("sigmoid") for i in (0, 1))
    if gates == GRU_GATES:
        new = (inputs[2] + first * states[2]).apply("tanh")
        (new + second * (old - new)).store(dtype)
    else:
        cell = second * old + first * (inputs[2] + states[2]).apply("tanh")
        ((inputs[3] + states[3]).apply("sigmoid") * cell.apply("tanh")).store(dtype)
        cell.store(dtype)
    return builder.program()


@functools.lru_cache(maxsize=256)
def _step_plan(gates: int, dtype: DType, batch: int, hidden: int, bias: Layout | None) -> ProgramPlan:
    program, state = _step_program(gates, dtype, bias is not None), dense((batch, hidden))
    sums = [dense((batch, gates * hidden))] * 2 + ([bias] if bias else [])
    parts = [each.narrow(-1, gate * hidden, hidden) for each in sums for gate in range(gates)]
    return ProgramPlan(program, state.shape, [*[state] * len(program.destinations), *parts, state])


@functools.lru_cache(maxsize=256)
def _product_plan(batch: int, weight: Layout) -> Gemm:
    return Gemm(dense((1, batch, weight.shape[1])), weight.broadcast_to((1, *weight.shape)).permute((0, 2, 1)))


def _settings(backend: Backend[Any]) -> object:
    return backend, backend.reduced_precision_f32, backend.reduced_precision_f16, backend.reduced_precision_bf16


class Recurrence(Generic[S]):
    """One cell's buffers for one batch size."""

    def __init__(self, gates: int, cell: RecurrentWeights[S], backend: Backend[S], batch: int) -> None:
        (rows, width), dtype = cell.weight_hh.shape, cell.weight_hh.dtype
        self._gates, self._cell, self._backend, self._batch = gates, cell, backend, batch
        self._settings, self._rounds = _settings(backend), 0
        self._replay: Callable[[], None] | None = None
        self._inputs, self._history, self._sums, self._c, self._unprojected = (
            empty(shape, dtype=dtype, device=backend)
            for shape in [
                (_ROUND, batch, rows),
                (_ROUND + 1, batch, width),
                (batch, rows),
                *[(batch, rows // gates)] * 2,
            ]
        )

    def suits(self, backend: Backend[S], batch: int) -> bool:
        """Whether it can serve a call. The backend's settings count, since a captured round keeps those that it had."""
        return (_settings(backend), batch) == (self._settings, self._batch)

    def _take_steps(self, count: int = _ROUND) -> None:
        """Take steps from the h in the history's first entry. That entry then gets the last h, for the next round."""
        backend, gates, batch, (_, weight, _, bias, projection) = self._backend, self._gates, self._batch, self._cell
        sums, c, size = self._sums.storage, self._c.storage, self._history.size // (_ROUND + 1)
        plan = _step_plan(gates, sums.dtype, batch, self._c.shape[1], None if bias is None else bias.layout)
        sources = [sums] * gates + ([] if bias is None else [bias.storage] * gates)
        old = backend.slice(self._history.storage, offset=0, count=size)
        for step in range(count):
            new = backend.slice(self._history.storage, offset=(step + 1) * size, count=size)
            given = [backend.slice(self._inputs.storage, offset=step * sums.length, count=sums.length)] * gates
            backend.gemm(sums, old, weight.storage, plan=_product_plan(batch, weight.layout))
            if gates == GRU_GATES:
                backend.run_program(new, *given, *sources, old, plan=plan)
            elif projection is None:
                backend.run_program(new, c, *given, *sources, c, plan=plan)
            else:
                backend.run_program(self._unprojected.storage, c, *given, *sources, c, plan=plan)
                backend.gemm(
                    new, self._unprojected.storage, projection.storage, plan=_product_plan(batch, projection.layout)
                )
            old = new
        self._history[0] = self._history[count]

    def _take_round(self) -> None:
        self._rounds += 1
        if not self._replay and self._rounds > _ROUNDS_BEFORE_CAPTURE and not this_thread.hook:
            # Imported here, as it would slow every import of `nn`.
            from xnpy.tensor.capture import capture

            self._replay = capture(self._take_steps)
        (self._replay or self._take_steps)()

    def run(self, inputs: Tensor[S], outputs: Tensor[S], states: Sequence[Tensor[S]]) -> None:
        """Fill `outputs` from the gates' `inputs`, both with the steps first. It updates h, and an LSTM's c."""
        own = self._history[0], self._c
        for mine, given in zip(own, states, strict=False):
            mine[...] = given
        for start in range(0, len(inputs), _ROUND):
            count = min(_ROUND, len(inputs) - start)
            self._inputs[:count] = inputs[start : start + count]
            if count == _ROUND:
                self._take_round()
            else:
                self._take_steps(count)
            outputs[start : start + count] = self._history[1 : count + 1]
        for mine, given in zip(own, states, strict=False):
            given[...] = mine
