"""Which values follow from shapes and constants alone, so that the host can work them out without reading back."""

from collections.abc import Callable, Iterable
from typing import Final

import numpy as np

from xnpy.onnx.graph import Graph, Node
from xnpy.onnx.running import Values

MEASURES: Final = "Shape", "Size", "shape_of_reshaped"


def reached(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> list[int]:
    found, waiting = dict[int, None](), list(starts)
    while waiting:
        if (value := waiting.pop()) not in found:
            found[value] = None
            waiting += following(value)
    return list(found)


def _following_from(nodes: Iterable[Node], constants: Iterable[int]) -> set[int]:
    found = set(constants)
    for node in nodes:
        is_numpy = node.operator.runs_on_host and not node.bodies and "device" not in node.options
        if node.operator.name in MEASURES or (is_numpy and node.reads <= found):
            found.update(node.outputs)
    return found


def by_shapes(graph: Graph, constants: Values) -> set[int]:
    """The values of this graph that follow from its own Shape and Size nodes, and the constants on the host."""
    return _following_from(graph.nodes, (x for x in graph.outer if isinstance(constants.get(x), np.ndarray)))


def sources(makers: dict[int, Node], values: Iterable[int]) -> list[int]:
    """These values and all that they are made from, back to the constants and the results of Shape and Size."""

    def inputs(value: int) -> Iterable[int]:
        node = makers.get(value)
        return node.reads if node and node.operator.name not in MEASURES else ()

    return reached(values, inputs)


def kept_on_host(graph: Graph, constants: Values) -> frozenset[int]:
    """The values that a shape is made of. They stay on the host however large they are, as a long range may be."""
    nodes = list(graph.all_nodes())
    wanted = {node.inputs[i] for node in nodes for i, _ in node.host_inputs}
    wanted |= {node.inputs[-1] for node in nodes if node.operator.name in ("NonZero", "Compress")}
    wanted &= _following_from(nodes, constants)
    return frozenset(sources({value: node for node in nodes for value in node.outputs}, wanted))
