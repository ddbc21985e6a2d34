"""A model's graph, once it is read. Each value has a number that no other in the model has."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol

from xnpy import DType
from xnpy.onnx.table import Operator, Parameter
from xnpy.onnx.values import Host, Place

ABSENT: Final = 0
"""Stands for an optional input or output that is left out."""


@dataclass(frozen=True)
class Port:
    """An input or output of a model."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None
    """An axis that may vary has its name, or None. The shape is None if the file does not state even the rank."""

    def __str__(self) -> str:
        axes = ["..."] if self.shape is None else ["?" if each is None else repr(each) for each in self.shape]
        return f"{self.dtype}[{', '.join(axes)}]"


@dataclass(frozen=True, eq=False)
class Node:
    operator: Operator
    label: str
    """What an error calls it."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    bodies: dict[str, "Graph"] = field(default_factory=dict)
    unfused: "Graph | None" = None
    """The nodes that it replaces. They run if its function returns NotImplemented."""

    @functools.cached_property
    def given(self) -> list[tuple[int, Parameter]]:
        """The position and the parameter of each input that is not absent."""
        parameters = self.operator.inputs(len(self.inputs))
        return [(position, parameters[position]) for position, value in enumerate(self.inputs) if value != ABSENT]

    @functools.cached_property
    def movable(self) -> list[tuple[int, Place]]:
        """The inputs that go to the device if the node runs there."""
        return [(i, each.place) for i, each in self.given if each.place and each.place is not Place.ANYWHERE]

    @functools.cached_property
    def host_inputs(self) -> list[tuple[int, Callable[[Any], Any]]]:
        return [(i, each.read) for i, each in self.given if each.read]

    @functools.cached_property
    def reads(self) -> frozenset[int]:
        inner = [*self.bodies.values(), *filter(None, [self.unfused])]
        return frozenset(self.inputs).union(*(graph.outer for graph in inner)) - {ABSENT}


class Step(NamedTuple):
    """What a run needs of a node, in one place. Large tensors push Python out of the cache, so each lookup costs."""

    node: Node
    function: Callable[..., Any] | None
    """The operator's function with the options bound. None for a node with bodies, which are bound in each run."""
    inputs: tuple[int, ...]
    movable: tuple[int, ...]
    runs_on_host: bool
    host_inputs: tuple[tuple[int, Callable[[Any], Any]], ...]
    only_output: int
    last_uses: tuple[int, ...]
    """The values that nothing needs after it."""


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    ports: tuple[Port | None, ...] = ()
    """Of the outputs, as far as they are known."""

    @functools.cached_property
    def outer(self) -> frozenset[int]:
        """The constants that it uses, and the values of the graphs around it."""
        made = {value for node in self.nodes for value in node.outputs}
        return frozenset(self.outputs).union(*(node.reads for node in self.nodes)) - made - {*self.inputs}

    @functools.cached_property
    def makers(self) -> dict[int, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @functools.cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.nodes)}

    def in_order(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(sorted(nodes, key=self._positions.__getitem__))

    @functools.cached_property
    def steps(self) -> list[Step]:
        needed, found = {ABSENT, *self.outputs}, []
        for node in reversed(self.nodes):
            function = node.operator.function
            found.append(
                Step(
                    node,
                    None if node.bodies else functools.partial(function, **node.options) if node.options else function,
                    node.inputs,
                    tuple([i for i, _ in node.movable]),
                    node.operator.runs_on_host,
                    tuple(node.host_inputs),
                    node.outputs[0] if len(node.outputs) == 1 else ABSENT,
                    tuple({*node.reads, *node.outputs} - needed),
                )
            )
            needed |= node.reads
        return found[::-1]

    def with_nodes(self, nodes: Iterable[Node], outputs: Iterable[int] | None = None) -> "Graph":
        """This graph with other nodes, less those that its outputs do not need."""
        outputs, kept = tuple(self.outputs if outputs is None else outputs), []
        needed = set(outputs)
        for node in reversed(list(nodes)):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed |= node.reads
        return Graph(self.inputs, tuple(kept[::-1]), outputs, self.ports)

    def all_nodes(self) -> Iterable[Node]:
        """Its nodes, the nodes of their bodies, and those that a fused node replaces."""
        for node in self.nodes:
            yield from node.unfused.all_nodes() if node.unfused else ()
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()


class Body(Protocol):
    """How an operator gets an attribute that is a graph."""

    def __call__(self, *inputs: Any) -> list[Any]: ...

    def no_results(self) -> list[Host]:
        """For each output, a stack of none of its values."""
