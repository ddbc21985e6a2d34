"""The LSTM and GRU layers."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Final, Generic, Self

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.hooks import this_thread
from xnpy.core.messages import missing_weight
from xnpy.core.storage import S
from xnpy.nn.products import Weight, linear
from xnpy.nn.recurrence import GRU_GATES, LSTM_GATES, Recurrence, RecurrentWeights
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.creation import empty, zeros
from xnpy.tensor.manipulation import contiguous, permute_dims, split

_recurrences: Final = weakref.WeakKeyDictionary[object, dict[int, Recurrence[Any]]]()
"""For each layer, the buffers of its latest call by the cell's number.

A call takes them out while it uses them, so that no two threads share them.
"""


@dataclass(frozen=True, eq=False)
class _Recurrent(Generic[S]):
    _GATES: ClassVar[int]

    cells: tuple[RecurrentWeights[S], ...]
    """The weights, layer by layer. With `bidirectional`, each layer's forward cell comes before its backward one."""
    _: KW_ONLY
    bidirectional: bool = False
    batch_first: bool = False

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, batch_first: bool = False) -> Self:
        """The layer with the tensors of `weights` that have PyTorch's names, from `<prefix>.weight_ih_l0` on.

        Those names say how many layers and directions there are, and whether they have biases and projections.
        """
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
        hidden, projects = rows // self._GATES, first.weight_hr is not None and self._GATES == LSTM_GATES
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
        """The outputs, and the final states: h, and for an LSTM c."""
        op, first, directions = type(self).__name__, self.cells[0], 1 + self.bidirectional
        arguments.beside(op, "x", x, first.weight_ih)
        if x.ndim not in (2, 3) or x.shape[-1] != first.weight_ih.shape[1]:
            raise ArgumentError(needs(op, "x", f"of rank 2 or 3, with {first.weight_ih.shape[1]} features", x.shape))
        is_batched, is_lstm = x.ndim == 3, self._GATES == LSTM_GATES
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
        for layer in range(0, len(self.cells), directions):
            output = empty((*x.shape[:2], directions * widths[0]), dtype=x.dtype, device=x.device)
            for number, part in enumerate(split(output, directions, axis=2), layer):
                self._run_cell(number, x, part, [each[number] for each in states], is_backward=number > layer)
            x = output
        return x[:, 0] if not is_batched else contiguous(permute_dims(x, (1, 0, 2))) if self.batch_first else x, shown

    def _run_cell(
        self, number: int, x: Tensor[S], output: Tensor[S], states: list[Tensor[S]], is_backward: bool
    ) -> None:
        # Whatever records or watches this call must see its plain ops, on buffers of its own.
        cell, kept = self.cells[number], {} if this_thread.hook else _recurrences.setdefault(self, {})
        recurrence = kept.pop(number, None)
        if not recurrence or not recurrence.suits(x.device, x.shape[1]):
            recurrence = Recurrence(self._GATES, cell, x.device, x.shape[1])
        order = slice(None, None, -1 if is_backward else 1)
        recurrence.run(linear(x, cell.weight_ih, cell.bias_ih)[order], output[order], states)
        kept[number] = recurrence


class LSTM(_Recurrent[S]):
    """A frozen layer that computes PyTorch's LSTM: `output, (h, c) = lstm(x, (h, c))`. The states are 0 by default.

    `x` is `(steps, batch, in)`, and `output` is `(steps, batch, directions * out)`. `batch_first` exchanges their first
    two axes. `h` is `(layers * directions, batch, out)` and `c` is `(layers * directions, batch, hidden)`, where `out`
    is `hidden` unless there is a projection. All may lack the batch axis.
    """

    _GATES = LSTM_GATES

    def __call__(
        self, x: Tensor[S], state: tuple[Tensor[S], Tensor[S]] | None = None
    ) -> tuple[Tensor[S], tuple[Tensor[S], Tensor[S]]]:
        output, (h, c) = self._run(x, state)
        return output, (h, c)


class GRU(_Recurrent[S]):
    """A frozen layer that computes PyTorch's GRU: `output, h = gru(x, h)`. The state is 0 by default.

    `x` is `(steps, batch, in)`, and `output` is `(steps, batch, directions * hidden)`. `batch_first` exchanges their
    first two axes. `h` is `(layers * directions, batch, hidden)`. All may lack the batch axis.
    """

    _GATES = GRU_GATES

    def __call__(self, x: Tensor[S], state: Tensor[S] | None = None) -> tuple[Tensor[S], Tensor[S]]:
        output, (h,) = self._run(x, None if state is None else (state,))
        return output, h
