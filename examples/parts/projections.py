"""Joining layers that have one input, so that they take one product."""

import itertools
from collections.abc import Sequence

import xnpy
from xnpy import QuantFormat, QuantizedTensor, Tensor, nn


def format_of(weight: nn.Weight) -> QuantFormat | None:
    return None if isinstance(weight, Tensor) else weight.format


def joined(weights: Sequence[nn.Weight]) -> nn.Weight:
    """One weight with the outputs of all, which have one format."""
    rows = xnpy.concat([each if isinstance(each, Tensor) else each.packed for each in weights], axis=-2)
    return rows if isinstance(weights[0], Tensor) else QuantizedTensor(rows, weights[0].format)


def _as_one(layers: list[nn.Linear]) -> nn.Linear:
    if len(layers) == 1:
        return layers[0]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return nn.Linear(joined([layer.weight for layer in layers]), xnpy.concat(biases) if biases else None)


class Projections:
    """Layers with one input. Neighbours in one format become one product. In a GGUF file, v often has its own."""

    def __init__(self, *layers: nn.Linear) -> None:
        runs = [list(run) for _, run in itertools.groupby(layers, lambda layer: format_of(layer.weight))]
        self.sizes, self.layers = [layer.weight.shape[0] for layer in layers], [_as_one(run) for run in runs]
        self.cuts = tuple(tuple(itertools.accumulate(layer.weight.shape[0] for layer in run[:-1])) for run in runs)

    def __call__(self, x: Tensor) -> list[Tensor]:
        products = zip([layer(x) for layer in self.layers], self.cuts, strict=True)
        return [output for product, cuts in products for output in xnpy.split(product, cuts, axis=-1)]
