"""Finding trees of nodes in a graph, and putting one node in the place of each."""

import collections
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xnpy.onnx.graph import ABSENT, Graph, Node
from xnpy.onnx.hosting import by_shapes
from xnpy.onnx.running import Values
from xnpy.onnx.table import Operator, is_group
from xnpy.onnx.values import dtype_of


class Op:
    """A node with these inputs and options. An option that is a `Named` may have any value."""

    def __init__(self, name: str, *inputs: "Pattern", **options: Any) -> None:
        self.name, self.inputs, self.options = name, inputs, options


class AnyOf:
    """The first that fits."""

    def __init__(self, *choices: "Pattern") -> None:
        self.choices = choices


class Named(NamedTuple):
    """Any value, which the fused function gets under this name. It must be the same wherever the name stands."""

    name: str


class Constant(Named):
    """One that is known at load."""


class OnHost(Named):
    """One that follows from small constants and shapes."""


class Zeros:
    """A constant of any shape that holds only zeros."""


Pattern: TypeAlias = Op | AnyOf | Named | Zeros | float
"""A number stands for a constant of one element, which may be rounded."""


class Fusion(NamedTuple):
    pattern: Pattern
    operator: Operator


def fusion(pattern: Pattern) -> Callable[[Callable[..., Any]], Fusion]:
    """The function returns NotImplemented for shapes that it does not take, and the nodes then run as they are."""

    def with_function(function: Callable[..., Any]) -> Fusion:
        kinds = [
            each.annotation
            for each in inspect.signature(function).parameters.values()
            if each.kind is not each.KEYWORD_ONLY
        ]

        @functools.wraps(function)
        def grouping(*inputs: Any, **options: Any) -> Any:
            rest = iter(inputs)
            return function(
                *[x(*itertools.islice(rest, len(x._fields))) if is_group(x) else next(rest) for x in kinds], **options
            )

        return Fusion(pattern, Operator(function.__name__, grouping if any(map(is_group, kinds)) else function))

    return with_function


def optional(name: str, x: Pattern, *others: Pattern) -> Pattern:
    return AnyOf(Op(name, x, *others), x)


class _Match(NamedTuple):
    named: dict[str, Any]
    nodes: frozenset[Node]


class _Matcher:
    def __init__(self, graph: Graph, constants: Values) -> None:
        self._constants, self._makers = constants, graph.makers
        self._users = collections.defaultdict[int, list[Node | None]](list, {each: [None] for each in graph.outputs})
        self._on_host = by_shapes(graph, constants)
        for node in graph.nodes:
            for value in node.reads if node.operator.name != "Shape" else ():
                self._users[value].append(node)

    def first(self, pattern: Pattern, root: Node) -> _Match | None:
        """The first match at `root` whose inner values nothing else needs, so that no work is done twice."""
        for match in self._matches(pattern, root.outputs[0], _Match({}, frozenset())):
            inner = (value for node in match.nodes - {root} for value in node.outputs)
            if all(match.nodes.issuperset(self._users[value]) for value in inner):
                return match
        return None

    def _matches(self, pattern: Pattern, value: int, so_far: _Match) -> Iterator[_Match]:
        if isinstance(pattern, AnyOf):
            for choice in pattern.choices:
                yield from self._matches(choice, value, so_far)
        elif isinstance(pattern, Op):
            if (node := self._makers.get(value)) and node.operator.name == pattern.name:
                yield from self._node_matches(pattern, node, so_far)
        elif isinstance(pattern, Named):
            allowed = {Constant: self._constants, OnHost: self._on_host}.get(type(pattern), (value,))
            if value != ABSENT and value in allowed and so_far.named.get(pattern.name, value) == value:
                yield so_far._replace(named=so_far.named | {pattern.name: value})
        elif isinstance(pattern, Zeros):
            if value in self._constants and not self._constants[value].any():
                yield so_far
        elif isinstance(number := self._constants.get(value), np.ndarray) and number.shape in ((), (1,)):
            rounded = np.array(pattern, number.dtype).item() if dtype_of(number).is_half else pattern
            if math.isclose(number.item(), rounded, rel_tol=1e-6):
                yield so_far

    def _node_matches(self, pattern: Op, node: Node, so_far: _Match) -> Iterator[_Match]:
        named = dict(so_far.named)
        for name, wanted in pattern.options.items():
            if isinstance(wanted, Named):
                wanted = named.setdefault(wanted.name, node.options[name])
            if node.options[name] != wanted:
                return
        if len(node.outputs) == 1 and not any(node.inputs[len(pattern.inputs) :]):
            commutes = pattern.name in ("Add", "Mul")
            for inputs in itertools.permutations(node.inputs) if commutes else [node.inputs]:
                yield from self._all_match(pattern.inputs, inputs, _Match(named, so_far.nodes | {node}))

    def _all_match(self, patterns: Sequence[Pattern], values: Sequence[int], so_far: _Match) -> Iterator[_Match]:
        if not patterns:
            yield so_far
            return
        for match in self._matches(patterns[0], values[0], so_far):
            yield from self._all_match(patterns[1:], values[1:], match)


def fused(graph: Graph, constants: Values, fusions: Sequence[Fusion]) -> Graph:
    """The graph with one node for each match. It is searched from its end, so that the largest match comes first."""
    matcher, nodes, taken = _Matcher(graph, constants), list[Node](), set[Node]()
    for node in reversed(graph.nodes):
        for pattern, operator in fusions if node not in taken else ():
            if match := matcher.first(pattern, node):
                taken |= match.nodes
                inputs = tuple(match.named.get(each.name, ABSENT) for each in operator.inputs())
                options = {name: match.named[name] for name in operator.attributes if name in match.named}
                unfused = Graph((), graph.in_order(match.nodes), node.outputs)
                node = Node(operator, node.label, inputs, node.outputs, options, unfused=unfused)
                break
        bodies = {name: fused(body, constants, fusions) for name, body in node.bodies.items()}
        nodes.append(dataclasses.replace(node, bodies=bodies) if bodies else node)
    return graph.with_nodes(reversed(nodes))
