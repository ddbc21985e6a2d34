"""RNN, GRU and LSTM. The forms that PyTorch has go to `xnpy.nn`, and the others take their steps here."""

from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.operators.indexing import reverse_sequences
from xnpy.onnx.table import operator

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Literal["Sigmoid", "Tanh", "Relu", "sigmoid", "tanh", "relu"]
"""The attribute is a list of these."""
Function: TypeAlias = Callable[[Tensor[Any]], Tensor[Any]]
States: TypeAlias = Sequence[Tensor[Any]]

_ACTIVATIONS: Final[dict[str, Function]] = {"sigmoid": nn.sigmoid, "tanh": xnpy.tanh, "relu": nn.relu}


class _Cell(NamedTuple):
    """One direction."""

    number: int
    weights: nn.RecurrentWeights[Any]
    activations: list[Function]
    is_plain: bool
    """Whether it has the default activations, and runs every sequence to the end."""

    def in_order(self, *gates: int) -> tuple[nn.RecurrentWeights[Any]]:
        """The weights as one layer of `nn`'s, whose gates are in another order than ONNX's."""
        parts = (None if x is None else xnpy.split(x, len(gates)) for x in self.weights)
        return (nn.RecurrentWeights._make(x and xnpy.concat([x[gate] for gate in gates]) for x in parts),)


Step: TypeAlias = Callable[[_Cell, Tensor[Any], States], States]
Whole: TypeAlias = Callable[[_Cell, Tensor[Any], States], tuple[Tensor[Any], States]]


def _clipped(function: Function, limit: float | None) -> Function:
    return function if limit is None else lambda x: function(xnpy.clip(x, -limit, limit))


def _cells(
    w: Tensor[Any],
    r: Tensor[Any],
    b: Tensor[Any] | None,
    given: Any,
    usual: list[str],
    clip: float | None,
    is_whole: bool,
) -> list[_Cell]:
    cells, names = [], [name.lower() for name in given or usual] * len(w)
    for i in range(len(w)):
        own = names[i * len(usual) :][: len(usual)]
        weights = nn.RecurrentWeights(w[i], r[i], *(() if b is None else xnpy.split(b[i], 2)))
        is_plain = own == usual and clip is None and is_whole
        functions = [_ACTIVATIONS[name] for name in own]
        # As in onnxruntime, the sums for the gates are clipped, but not an LSTM's cell.
        cells.append(_Cell(i, weights, [*(_clipped(each, clip) for each in functions[:2]), *functions[2:]], is_plain))
    return cells


def _stepwise(
    cell: _Cell, x: Tensor[Any], states: States, lengths: Tensor[Any] | None, step: Step
) -> tuple[Tensor[Any], States]:
    outputs = xnpy.empty((len(x), *states[0].shape), dtype=x.dtype, device=x.device)
    for time, sums in enumerate(nn.linear(x, cell.weights.weight_ih, cell.weights.bias_ih)):
        new = step(cell, sums, states)
        if lengths is None:
            outputs[time], states = new[0], new
        else:
            goes_on = lengths[:, None] > time
            outputs[time] = xnpy.where(goes_on, new[0], 0.0)
            states = [xnpy.where(goes_on, *pair) for pair in zip(new, states, strict=True)]
    # As in onnxruntime, an empty sequence ends with zeros.
    return outputs, states if lengths is None else [xnpy.where(lengths[:, None] > 0, each, 0.0) for each in states]


def _run(
    cells: list[_Cell],
    x: Tensor[Any],
    lengths: Tensor[Any] | None,
    initial: list[Tensor[Any] | None],
    direction: Direction,
    layout: int,
    step: Step,
    whole: Whole | None = None,
) -> tuple[Tensor[Any], ...]:
    def steps_first(x: Tensor[Any]) -> Tensor[Any]:
        return x.swapaxes(0, 1) if layout else x

    def in_its_order(cell: _Cell, x: Tensor[Any]) -> Tensor[Any]:
        if direction != "reverse" and not cell.number:
            return x
        return x[::-1] if lengths is None else reverse_sequences(x, lengths)

    x, outputs, finals = steps_first(x), [], []
    zeros = xnpy.zeros((x.shape[1], cells[0].weights.weight_hh.shape[1]), dtype=x.dtype, device=x.device)
    for cell in cells:
        inputs, states = (
            in_its_order(cell, x),
            [zeros if each is None else steps_first(each)[cell.number] for each in initial],
        )
        output, final = (
            whole(cell, inputs, states) if whole and cell.is_plain else _stepwise(cell, inputs, states, lengths, step)
        )
        outputs.append(in_its_order(cell, output))
        finals.append(final)
    stacked = xnpy.stack(outputs, axis=1)
    return xnpy.moveaxis(stacked, 2, 0) if layout else stacked, *(
        steps_first(xnpy.stack(each)) for each in zip(*finals, strict=True)
    )


def _from_state(cell: _Cell, h: Tensor[Any], rows: slice = slice(None)) -> Tensor[Any]:
    _, weight, _, bias, _ = cell.weights
    return nn.linear(h, weight[rows], None if bias is None else bias[rows])


@operator("RNN", since=7, most_outputs=2)
def rnn(
    x: Tensor[Any],
    w: Tensor[Any],
    r: Tensor[Any],
    b: Tensor[Any] | None = None,
    lengths: Tensor[Any] | None = None,
    h: Tensor[Any] | None = None,
    *,
    activations: Activation | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor[Any], ...]:
    def step(cell: _Cell, sums: Tensor[Any], states: States) -> States:
        return [cell.activations[0](sums + _from_state(cell, states[0]))]

    return _run(_cells(w, r, b, activations, ["tanh"], clip, False), x, lengths, [h], direction, layout, step)


@operator("GRU", since=7, most_outputs=2)
def gru(
    x: Tensor[Any],
    w: Tensor[Any],
    r: Tensor[Any],
    b: Tensor[Any] | None = None,
    lengths: Tensor[Any] | None = None,
    h: Tensor[Any] | None = None,
    *,
    activations: Activation | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor[Any], ...]:
    gates, last = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def step(cell: _Cell, sums: Tensor[Any], states: States) -> States:
        (gate, squash), (h,) = cell.activations, states
        update, reset = xnpy.split(gate(sums[:, gates] + _from_state(cell, h, gates)), 2, axis=1)
        kept = reset * _from_state(cell, h, last) if linear_before_reset else _from_state(cell, reset * h, last)
        return [(1 - update) * squash(sums[:, last] + kept) + update * h]

    def whole(cell: _Cell, x: Tensor[Any], states: States) -> tuple[Tensor[Any], States]:
        outputs, h = nn.GRU(cell.in_order(1, 0, 2))(x, states[0][None])
        return outputs, [h[0]]

    cells = _cells(w, r, b, activations, ["sigmoid", "tanh"], clip, lengths is None and bool(linear_before_reset))
    return _run(cells, x, lengths, [h], direction, layout, step, whole)


@operator("LSTM", since=7, most_outputs=3)
def lstm(
    x: Tensor[Any],
    w: Tensor[Any],
    r: Tensor[Any],
    b: Tensor[Any] | None = None,
    lengths: Tensor[Any] | None = None,
    h: Tensor[Any] | None = None,
    c: Tensor[Any] | None = None,
    peepholes: Tensor[Any] | None = None,
    *,
    activations: Activation | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: int = 0,
) -> tuple[Tensor[Any], ...]:
    def step(cell: _Cell, sums: Tensor[Any], states: States) -> States:
        (gate, squash, _), (h, c) = cell.activations, states
        enters, leaves, stays, new = xnpy.split(sums + _from_state(cell, h), 4, axis=1)

        def opened(sums: Tensor[Any], number: int, c: Tensor[Any]) -> Tensor[Any]:
            return gate(sums if peepholes is None else sums + xnpy.split(peepholes[cell.number], 3)[number] * c)

        c = opened(stays, 2, c) * c + opened(enters, 0, c) * squash(new)
        return [opened(leaves, 1, c) * cell.activations[2](c), c]

    def whole(cell: _Cell, x: Tensor[Any], states: States) -> tuple[Tensor[Any], States]:
        outputs, (h, c) = nn.LSTM(cell.in_order(0, 2, 3, 1))(x, (states[0][None], states[1][None]))
        return outputs, [h[0], c[0]]

    cells = _cells(w, r, b, activations, ["sigmoid", "tanh", "tanh"], clip, lengths is None and peepholes is None)
    return _run(cells, x, lengths, [h, c], direction, layout, step, whole)
