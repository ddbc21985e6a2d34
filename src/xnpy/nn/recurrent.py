"""LSTM and GRU. One product takes in all the inputs; each step is then a product and a program, for both directions."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Generic, NamedTuple, Self

from xnpy.core.dtypes import FLOATS, DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, dense
from xnpy.core.messages import missing_weight
from xnpy.core.plans import Gemm
from xnpy.core.programs.builder import Builder
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import Program
from xnpy.core.storage import S
from xnpy.nn.products import Weight, linear
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.creation import empty, zeros
from xnpy.tensor.manipulation import concat, contiguous, flip, permute_dims, stack, unstack

_LSTM_GATES, _GRU_GATES = 4, 3


class RecurrentWeights(NamedTuple, Generic[S]):
    """Of one layer in one direction, under PyTorch's names, with its order of gates."""

    weight_ih: Tensor[S]
    weight_hh: Tensor[S]
    bias_ih: Tensor[S] | None = None
    bias_hh: Tensor[S] | None = None
    weight_hr: Tensor[S] | None = None
    """An LSTM's projection."""


@functools.cache
def _step_program(gates: int, dtype: DType) -> Program:
    """It loads each gate's part from the input, from the state and from the bias, and then the old c, or a GRU's h."""
    builder = Builder()
    inputs, states, biases = ([builder.load(dtype) for _ in range(gates)] for _ in range(3))
    states, old = [state + bias for state, bias in zip(states, biases, strict=True)], builder.load(dtype)
    first, second = ((inputs[i] + states[i]).apply("sigmoid") for i in (0, 1))
    if gates == _GRU_GATES:
        new = (inputs[2] + first * states[2]).apply("tanh")
        (new + second * (old - new)).store(dtype)
    else:
        cell = second * old + first * (inputs[2] + states[2]).apply("tanh")
        ((inputs[3] + states[3]).apply("sigmoid") * cell.apply("tanh")).store(dtype)
        cell.store(dtype)
    return builder.program()


@functools.lru_cache(maxsize=CACHE_SIZE)
def _step_plan(gates: int, dtype: DType, shape: Shape) -> ProgramPlan:
    """For states of shape (directions, batch, hidden)."""
    (directions, batch, hidden), program = shape, _step_program(gates, dtype)
    sums, biases = (dense((directions, rows, gates * hidden)) for rows in (batch, 1))
    parts = [each.narrow(2, gate * hidden, hidden) for each in (sums, sums, biases) for gate in range(gates)]
    return ProgramPlan(program, shape, [*[dense(shape)] * len(program.destinations), *parts, dense(shape)])


def _side_by_side(tensors: Sequence[Tensor[S]], axis: int = 0) -> Tensor[S]:
    """A stack that starts its storage. A lone tensor is copied only if it does not."""
    if len(tensors) == 1 and tensors[0].layout == dense(tensors[0].shape):
        return tensors[0][*[slice(None)] * axis, None]
    return stack(tensors, axis=axis)


def _times(states: Layout, weight: Tensor[S]) -> Gemm:
    return Gemm(states, weight.layout.permute((0, 2, 1)))


def _run_layer(
    gates: int, x: Tensor[S], cells: Sequence[RecurrentWeights[S]], h: Tensor[S], c: Tensor[S] | None
) -> tuple[Tensor[S], Tensor[S]]:
    """The outputs for x of (steps, batch, in), and the last h. It updates c, which starts its storage."""
    backend, dtype, (steps, batch, _), rows = x.device, x.dtype, x.shape, cells[0].weight_ih.shape[0]
    ordered = [linear(flip(x, axis=0) if i else x, each.weight_ih, each.bias_ih) for i, each in enumerate(cells)]
    inputs, weight = _side_by_side(ordered, 1).storage, _side_by_side([each.weight_hh for each in cells])
    biases = [zeros(rows, dtype=dtype, device=backend) if each.bias_hh is None else each.bias_hh for each in cells]
    history = empty((steps + 1, *h.shape), dtype=dtype, device=backend)
    history[0] = h
    product, plan = _times(dense(h.shape), weight), _step_plan(gates, dtype, (len(cells), batch, rows // gates))
    sums = backend.alloc_uninit(dtype, count=product.dst.size)
    sources = [sums] * gates + [_side_by_side(biases).storage] * gates
    projections = [each.weight_hr for each in cells if each.weight_hr is not None]
    if projections:
        narrowing, wide = _side_by_side(projections), backend.alloc_uninit(dtype, count=plan.layouts[0].size)
        projection = _times(plan.layouts[0], narrowing)
    states = [backend.slice(history.storage, offset=step * h.size, count=h.size) for step in range(steps + 1)]
    for step, (old, new) in enumerate(itertools.pairwise(states)):
        given = [backend.slice(inputs, offset=step * sums.length, count=sums.length)] * gates
        backend.gemm(sums, old, weight.storage, plan=product)
        if c is None:
            backend.run_program(new, *given, *sources, old, plan=plan)
        else:
            backend.run_program(wide if projections else new, c.storage, *given, *sources, c.storage, plan=plan)
        if projections:
            backend.gemm(new, wide, narrowing.storage, plan=projection)
    forward, *backward = unstack(history[1:], axis=1)
    return concat([forward, flip(backward[0], axis=0)], axis=-1) if backward else forward, history[-1]


@dataclass(frozen=True, eq=False)
class _Recurrent(Generic[S]):
    _GATES: ClassVar[int]

    cells: tuple[RecurrentWeights[S], ...]
    """Layer by layer. If it is bidirectional, each layer's forward cell comes before its backward one."""
    _: KW_ONLY
    bidirectional: bool = False
    batch_first: bool = False

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, batch_first: bool = False) -> Self:
        """With all the layers and directions that there are from `prefix.weight_ih_l0` on."""
        op, start, cells = f"{cls.__name__}.load", f"{prefix}." if prefix else "", list[RecurrentWeights[S]]()
        directions = ("", "_reverse") if f"{start}weight_ih_l0_reverse" in weights else ("",)

        def found(field: str, suffix: str) -> Tensor[S] | None:
            if (name := f"{start}{field}{suffix}") in weights:
                arguments.tensor(op, name, value := weights[name], FLOATS)
                return value  # type: ignore[return-value]
            if field in ("weight_ih", "weight_hh"):
                raise missing_weight(op, name, weights)
            return None

        for layer in itertools.count():
            if layer and not any(f"{start}{field}_l{layer}" in weights for field in RecurrentWeights._fields):
                break
            for suffix in (f"_l{layer}{direction}" for direction in directions):
                cells.append(RecurrentWeights._make(found(field, suffix) for field in RecurrentWeights._fields))
        return cls(tuple(cells), bidirectional=len(directions) > 1, batch_first=batch_first)

    def __post_init__(self) -> None:
        op, directions = type(self).__name__, 1 + self.bidirectional
        if not self.cells or len(self.cells) % directions:
            raise ArgumentError(needs(op, "cells", f"{directions} for each layer", len(self.cells)))
        first = self.cells[0]
        for name, weight in (("weight_ih_l0", first.weight_ih), ("weight_hh_l0", first.weight_hh)):
            arguments.tensor(op, name, weight, FLOATS)
            if weight.ndim != 2 or weight.shape[0] % self._GATES:
                raise ArgumentError(needs(op, name, f"of shape ({self._GATES} * hidden, in)", weight.shape))
        (rows, inputs), outputs = first.weight_ih.shape, first.weight_hh.shape[1]
        hidden, projects = rows // self._GATES, first.weight_hr is not None and self._GATES == _LSTM_GATES
        outputs = outputs if projects else hidden
        for i, cell in enumerate(self.cells):
            layer, suffix = i // directions, "_reverse" * (i % directions)
            shapes = (
                (rows, outputs * directions if layer else inputs),
                (rows, outputs),
                (rows,),
                (rows,),
                (outputs, hidden),
            )
            if (cell.weight_hr is not None) != projects:
                raise ArgumentError(needs(op, "weight_hr", "in all the cells of an LSTM or in none", f"it in cell {i}"))
            for field, value, shape in zip(cell._fields, cell, shapes, strict=True):
                if value is not None:
                    arguments.beside(op, f"{field}_l{layer}{suffix}", value, first.weight_ih)
                    arguments.shaped(op, f"{field}_l{layer}{suffix}", value, shape)

    def _run(self, x: Tensor[S], given: Sequence[Tensor[S]] | None) -> tuple[Tensor[S], list[Tensor[S]]]:
        """The outputs, and h, and for an LSTM c."""
        op, first, directions = type(self).__name__, self.cells[0], 1 + self.bidirectional
        arguments.beside(op, "x", x, first.weight_ih)
        if x.ndim not in (2, 3) or x.shape[-1] != first.weight_ih.shape[1]:
            raise ArgumentError(needs(op, "x", f"of rank 2 or 3, with {first.weight_ih.shape[1]} features", x.shape))
        is_batched, is_lstm = x.ndim == 3, self._GATES == _LSTM_GATES
        x = x[:, None] if not is_batched else permute_dims(x, (1, 0, 2)) if self.batch_first else x
        widths = [first.weight_hh.shape[1], *[first.weight_hh.shape[0] // self._GATES] * is_lstm]
        states = [zeros((len(self.cells), x.shape[1], width), dtype=x.dtype, device=x.device) for width in widths]
        shown = states if is_batched else [each[:, 0] for each in states]
        if given is not None and (not isinstance(given, Sequence) or len(given) != len(states)):
            raise ArgumentError(needs(op, "the state", "a pair (h, c)", type(given).__name__))
        for name, state, value in zip("hc", shown, given or (), strict=False):
            arguments.beside(op, name, value, x)
            arguments.shaped(op, name, value, state.shape)
            state[...] = value
        for layer in (slice(start, start + directions) for start in range(0, len(self.cells), directions)):
            c = states[1][layer].copy() if is_lstm else None
            x, states[0][layer] = _run_layer(self._GATES, x, self.cells[layer], states[0][layer], c)
            if c is not None:
                states[1][layer] = c
        return x[:, 0] if not is_batched else contiguous(permute_dims(x, (1, 0, 2))) if self.batch_first else x, shown


class LSTM(_Recurrent[S]):
    """PyTorch's: `output, (h, c) = lstm(x, (h, c))`, for x of (steps, batch, in) or (steps, in). States start as 0."""

    _GATES = _LSTM_GATES

    def __call__(
        self, x: Tensor[S], state: tuple[Tensor[S], Tensor[S]] | None = None
    ) -> tuple[Tensor[S], tuple[Tensor[S], Tensor[S]]]:
        output, (h, c) = self._run(x, state)
        return output, (h, c)


class GRU(_Recurrent[S]):
    """PyTorch's: `output, h = gru(x, h)`, with the shapes of `LSTM`."""

    _GATES = _GRU_GATES

    def __call__(self, x: Tensor[S], state: Tensor[S] | None = None) -> tuple[Tensor[S], Tensor[S]]:
        output, (h,) = self._run(x, None if state is None else (state,))
        return output, h
