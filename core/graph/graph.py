"""The graph: the one form that tracing gives, each pass takes and returns, and a schedule runs."""

import collections
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from xnpy.core.definition import method_of
from xnpy.core.dtypes import DType
from xnpy.core.hooks import Method
from xnpy.core.layout import Layout, dense
from xnpy.core.rules import OPS
from xnpy.core.spans import clusters, span_of
from xnpy.core.storage import AnyBackend, Storage


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory that the function uses, and the line of the program at which it first appears."""

    dtype: DType
    count: int
    line: str
    storage: Storage | None = None
    """The real memory, if it outlives a call. Inputs, results and temporaries have none yet."""
    is_constant: bool = False
    """Whether nothing but the graph can reach that memory, and nothing writes it."""
    overlaps: "Buffer | None" = None
    """For an input that shares memory with others, one that stands for them all. Storages show this by address."""

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize


class Value(NamedTuple):
    """Elements of a buffer, as they are after a number of writes to its memory."""

    buffer: Buffer
    layout: Layout
    offset: int = 0
    """Where the storage that the op is given starts in the buffer. The layout counts from there."""
    version: int = 0
    """How many nodes have written the memory so far. For a node's destination, that node counts too."""


def whole(buffer: Buffer) -> Value:
    return Value(buffer, dense((buffer.count,)))


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A call that has passed its rule, with a value in place of each storage."""

    method: Method
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    line: str
    parts: tuple[tuple[str, str], ...] = ()
    """For a fused node, the op and the line of each call that it stands for."""
    within: str = ""
    """For a call that a default makes, the op of that default."""

    @functools.cached_property
    def values(self) -> list[Value]:
        return [each for each in (*self.arguments, *self.keywords.values()) if type(each) is Value]

    @property
    def name(self) -> str:
        """The op's name and kind, as in "unary silu", or "reduce max in softmax" within a default."""
        kind = self.keywords.get("kind")
        name = f"{self.method.op.name} {kind}" if kind else self.method.op.name
        return f"{name} in {self.within}" if self.within else name

    @property
    def is_pure(self) -> bool:
        """Whether its results are all that it does. A host program's kernel may do more, and a bad id must raise."""
        return self.method.op.name in OPS and not self.method.op.checks_on_device

    @property
    def writes(self) -> list[Value]:
        return self.values[: self.method.op.written(self.keywords)]

    @property
    def reads(self) -> list[Value]:
        return self.values[self.method.op.written(self.keywords) :]

    def operands(self, replace: Callable[[Value], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords, with each value replaced in the order of `values`."""
        arguments = tuple([replace(each) if type(each) is Value else each for each in self.arguments])
        return arguments, {name: replace(each) if type(each) is Value else each for name, each in self.keywords.items()}

    def with_values(self, values: Iterable[Value]) -> "Node":
        remaining = iter(values := list(values))
        arguments = tuple([next(remaining) if type(each) is Value else each for each in self.arguments])
        keywords = self.keywords
        if operator.length_hint(remaining):
            keywords = {name: next(remaining) if type(each) is Value else each for name, each in keywords.items()}
        node = Node(self.method, arguments, keywords, self.line, self.parts, self.within)
        vars(node)["values"] = values
        return node


class Graph:
    """Nodes in the order of their calls. It numbers the versions itself, so a pass need not."""

    def __init__(
        self, backend: AnyBackend, nodes: Iterable[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        self.backend, self.inputs, nodes = backend, inputs, list(nodes)
        every_value = (*inputs, *(value for node in nodes for value in node.values), *outputs)
        self.buffers = list(dict.fromkeys(value.buffer for value in every_value))
        self._memories = _memories(self.buffers)
        histories: dict[Buffer, list[Node]] = {memory: [] for memory in self._memories.values()}
        self._writers = {buffer: histories[memory] for buffer, memory in self._memories.items()}
        self.nodes = [self._numbered(node) for node in nodes]
        self.outputs = [self.final(value) for value in outputs]
        self.write_counts = collections.Counter(value.buffer for node in self.nodes for value in node.writes)

    @property
    def results(self) -> list[Buffer]:
        return list(dict.fromkeys(value.buffer for value in self.outputs))

    @property
    def ports(self) -> list[Buffer]:
        """The inputs and the results: the buffers whose memory differs from run to run."""
        return [*(value.buffer for value in self.inputs), *self.results]

    def memory_of(self, buffer: Buffer) -> Buffer:
        """One buffer that stands for all those that may overlap this one. They count their writes together."""
        return self._memories.get(buffer, buffer)

    def may_share(self, first: Buffer, second: Buffer) -> bool:
        return self.memory_of(first) is self.memory_of(second)

    def _numbered(self, node: Node) -> Node:
        writers, writes = self._writers, node.method.op.written(node.keywords)
        values = [Value(x[0], x[1], x[2], len(writers[x[0]]) + (i < writes)) for i, x in enumerate(node.values)]
        if values != node.values:
            node = node.with_values(values)
        for value in values[:writes]:
            if len(history := writers[value.buffer]) < value.version:
                history.append(node)
        return node

    def final(self, value: Value) -> Value:
        """The same elements after every node."""
        return Value(value.buffer, value.layout, value.offset, len(self._writers.get(value.buffer, ())))

    def writer(self, value: Value) -> Node | None:
        """The node that wrote this version, or None for the contents from before the call."""
        return self._writers[value.buffer][value.version - 1] if value.version else None

    def needs(self, node: Node) -> list[Node]:
        """The nodes whose results this one uses. That includes a destination's last writer, whose values may stay."""
        earlier = (*node.reads, *(value._replace(version=value.version - 1) for value in node.writes))
        return [writer for value in earlier if (writer := self.writer(value))]

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        return Graph(self.backend, nodes, self.inputs, self.outputs)

    def with_inputs(self, inputs: Sequence[Value]) -> "Graph":
        """The same nodes. Whoever runs them has to give memory to the buffers that are inputs no longer."""
        graph = copy.copy(self)
        graph.inputs = inputs
        return graph

    def copy_node(self, dst: Value, src: Value) -> Node:
        """A new node that copies between values of one shape."""
        if all(each.layout.is_contiguous and not each.layout.start for each in (dst, src)):
            op, keywords = "copy", dict[str, Any](count=dst.layout.size)
        else:
            op, keywords = "copy_strided", {"dst_layout": dst.layout, "src_layout": src.layout}
        return Node(method_of(type(self.backend), op), (dst, src), keywords, src.buffer.line)


def _memories(buffers: list[Buffer]) -> dict[Buffer, Buffer]:
    memories = {buffer: buffer.overlaps or buffer for buffer in buffers}
    stored = {buffer: span_of(buffer.storage) for buffer in buffers if buffer.storage}
    listed = list(stored)
    for first, *others in clusters(list(stored.values())):
        memories |= {listed[i]: listed[first] for i in others}
    return memories
