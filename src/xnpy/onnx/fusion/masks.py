"""Taking attention's mask apart: exporters write it whole, as `where(order & padding, 0, lowest)`."""

import dataclasses
import functools
import math
import operator
from typing import Any, Final

import numpy as np

import xnpy
from xnpy import Tensor
from xnpy.onnx.binding import Target
from xnpy.onnx.graph import Graph, Node
from xnpy.onnx.hosting import MEASURES, by_shapes, reached, sources
from xnpy.onnx.masking import MaskParts, Order
from xnpy.onnx.running import Run, Values
from xnpy.onnx.table import Operator
from xnpy.onnx.values import Value, distinct

_MASK_PARAMETERS: Final = {"attention": "mask.added", "Attention": "mask"}


class _OrderFinder:
    """It works the terms that follow from shapes out in NumPy, so it does not matter how the file writes them."""

    def __init__(self, terms: Graph, constants: Values, fill: float, target: Target) -> None:
        self._terms, self._fill, self._target = terms, fill, target
        self._constants = {value: constants[value] for value in terms.outer}
        self.find = functools.lru_cache(256)(self._find)

    def _find(self, *measures: int | tuple[int, ...]) -> Order | None:
        run, fill = Run(*self._target, {}, self._terms.makers), self._fill
        terms = run.graph(self._terms, self._constants, [np.array(each, np.int64) for each in measures])
        seen = functools.reduce(operator.and_, map(distinct, terms)) if terms else np.array(True)
        if seen.dtype != bool:
            seen, fill = seen == 0, float(seen.max(where=seen != 0, initial=-math.inf))
        if seen.all():
            return Order(False, fill)
        queries, keys = np.atleast_2d(seen).shape[-2:]
        is_causal = queries <= keys and (seen == np.tri(queries, keys, keys - queries, bool)).all()
        return Order(True, fill) if is_causal else None


def _parts(*inputs: Value, finder: Any, measures: int) -> Any:
    """The shapes that the order follows from, and then the terms that depend on data."""
    shapes, padding = [tuple(x.tolist()) if x.ndim else x.item() for x in inputs[:measures]], inputs[measures:]
    if not all(isinstance(x, Tensor) and x.dtype is xnpy.bool and x.shape[-2:-1] == (1,) for x in padding):
        return None
    return MaskParts(lambda: finder.find(*shapes), functools.reduce(operator.and_, padding) if padding else None)


_PARTS: Final = Operator("mask_parts", _parts)


class _Splitter:
    def __init__(self, graph: Graph, constants: Values, target: Target) -> None:
        self._graph, self._makers, self._constants, self._target = graph, graph.makers, constants, target
        self._by_shapes = by_shapes(graph, constants)

    def _maker(self, value: int, *names: str) -> Node | None:
        node = self._makers.get(value)
        return node if node and node.operator.name in names and value not in self._by_shapes else None

    def _number(self, value: int) -> float | None:
        x = self._constants.get(value)
        return float(x.item()) if isinstance(x, np.ndarray) and x.size == 1 and x.dtype != bool else None

    def _terms(self, condition: int) -> list[int]:
        def joined(value: int) -> tuple[int, ...]:
            node = self._maker(value, "And", "Expand")
            return node.inputs[: 2 if node.operator.name == "And" else 1] if node else ()

        return [value for value in reached([condition], joined) if not joined(value)]

    def _from_measures(self, outputs: tuple[int, ...]) -> Graph:
        """The nodes that make these values, from constants and from the results of Shape and Size."""
        made = [self._makers[value] for value in sources(self._makers, outputs) if value in self._makers]
        measures = tuple(node.outputs[0] for node in made if node.operator.name in MEASURES)
        nodes = self._graph.in_order({node for node in made if node.operator.name not in MEASURES})
        return Graph(measures, nodes, outputs)

    def parts_of(self, mask: int, label: str) -> Node | None:
        """A node that makes the mask's parts, if it has any. Its output is `-mask`, which no other value has."""
        fill: float | None = -math.inf
        if (choice := self._maker(mask, "Where")) and self._number(choice.inputs[1]) == 0:
            terms, fill = self._terms(choice.inputs[0]), self._number(choice.inputs[2])
        elif mask in self._by_shapes or self._maker(mask, "And", "Expand"):
            terms = self._terms(mask)
        else:
            return None
        if fill is None:
            return None
        order = self._from_measures(tuple(each for each in terms if each in self._by_shapes))
        inputs = *order.inputs, *(each for each in terms if each not in self._by_shapes)
        finder = _OrderFinder(order, self._constants, fill, self._target)
        return Node(_PARTS, label, inputs, (-mask,), {"finder": finder, "measures": len(order.inputs)})


def with_mask_parts(graph: Graph, constants: Values, target: Target) -> Graph:
    """Each attention gets the parts of its mask, from a body. It keeps the whole, which `compile` drops if unused."""
    splitter, nodes, found = _Splitter(graph, constants, target), list[Node](), dict[int, Node | None]()
    for node in graph.nodes:
        bodies = {name: with_mask_parts(body, constants, target) for name, body in node.bodies.items()}
        wanted = _MASK_PARAMETERS.get(node.operator.name)
        for mask in [node.inputs[i] for i, parameter in node.given if parameter.name == wanted]:
            if mask not in found and (parts := found.setdefault(mask, splitter.parts_of(mask, node.label))):
                nodes.append(parts)
            if found[mask]:
                bodies["mask_parts"] = Graph((), (), (-mask,))
        nodes.append(dataclasses.replace(node, bodies=bodies) if bodies else node)
    return graph.with_nodes(nodes)
