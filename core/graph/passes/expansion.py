"""Replacing a node by the calls that its default makes, so that the default's temporaries become the graph's own.

The default runs once, on stand-ins that have no memory. Its calls depend only on sizes, dtypes and overlap.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Final

import numpy as np

from xnpy.core import hooks
from xnpy.core.backend import Backend
from xnpy.core.definition import layouts_in, method_of, method_taking
from xnpy.core.dtypes import DType
from xnpy.core.graph.graph import Buffer, Graph, Node, Value
from xnpy.core.hooks import Call, Method
from xnpy.core.rules import OPS
from xnpy.core.storage import AnyBackend, Storage

MOST_CALLS: Final = 1 << 14
"""A default that makes more calls stays whole. Its allocations then cost little beside its work."""


class _TooManyCallsError(Exception):
    pass


class _StandIn(Storage):
    """A storage without memory, which stands for a buffer from some element on."""

    __slots__ = ("buffer", "offset")

    def __init__(self, backend: AnyBackend, buffer: Buffer, offset: int = 0, count: int | None = None) -> None:
        space, start = (buffer.storage.space, buffer.storage.byte_offset) if buffer.storage else (buffer, 0)
        length = buffer.count - offset if count is None else count
        super().__init__(backend, buffer.dtype, length, space, start + offset * buffer.dtype.itemsize)
        self.buffer, self.offset = buffer, offset


def _composed_default(node: Node, backend: AnyBackend) -> Method | None:
    """The default that takes this call in every run, unless it goes through the host."""
    op = node.method.op
    if OPS.get(op.name) is not op or op.runs_on_host or (op.visits_host and op.visits_host(node.keywords["plan"])):
        return None
    outlines: dict[tuple[Buffer, int], object] = {}

    def outline(value: Value) -> object:
        known = SimpleNamespace(dtype=value.buffer.dtype, length=value.buffer.count - value.offset)
        return outlines.setdefault((value.buffer, value.offset), known)

    try:
        method = method_taking(Call(node.method, backend, *node.operands(outline)))
    except Exception:
        # The backend's test needs more of a buffer, such as its address, so each run has to ask it.
        return None
    return method if method is method_of(Backend, op.name) else None


class _Expansion:
    """The hook that writes one node's calls down."""

    def __init__(self, node: Node, backend: AnyBackend, constant: Callable[[DType, bytes], Buffer]) -> None:
        self._node, self._backend, self._constant = node, backend, constant
        self.nodes: list[Node] = []
        self.allocates = False

    def run(self, default: Method) -> None:
        arguments, keywords = self._node.operands(lambda value: _StandIn(self._backend, value.buffer, value.offset))
        hooks.with_hook(self, Call(default, self._backend, arguments, keywords).run)

    def __call__(self, call: Call) -> Any:
        method, backend, arguments, keywords = call
        match method.op.name:
            case "alloc_uninit":
                self.allocates = True
                return _StandIn(backend, Buffer(arguments[0], keywords["count"], self._node.line))
            case "from_numpy":
                self.allocates = True
                return _StandIn(backend, self._constant(DType.from_numpy(arguments[0].dtype), arguments[0].tobytes()))
            case "slice":
                whole = arguments[0]
                return _StandIn(backend, whole.buffer, whole.offset + keywords["offset"], keywords["count"])
            case "cst":
                return method_of(Backend, "cst").run(backend, *arguments, **keywords)
        return self._compute(call)

    def _compute(self, call: Call) -> None:
        operands, count = [*call.arguments, *call.keywords.values()], len(call.arguments)
        for i, layout in layouts_in(call):
            operands[i] = Value(operands[i].buffer, layout, operands[i].offset)
        keywords = dict(zip(call.keywords, operands[count:], strict=True))
        node = Node(call.method, tuple(operands[:count]), keywords, self._node.line, within=self._node.name)
        if default := _composed_default(node, call.backend):
            call._replace(method=default).run()
        elif len(self.nodes) < MOST_CALLS:
            self.nodes.append(node)
        else:
            raise _TooManyCallsError


def expand_defaults(graph: Graph, *, inputs_may_alias: bool = False) -> Graph:
    """The same calls of the backend's own code, with no default left between that would allocate.

    With `inputs_may_alias`, a run's inputs may overlap each other, or a buffer that has a storage.
    """
    backend, inputs = graph.backend, {value.buffer for value in graph.inputs}

    @functools.cache
    def constant(dtype: DType, contents: bytes) -> Buffer:
        """A buffer for a default's host data. It is cached, so equal layers and a default's pieces share it."""
        array = np.frombuffer(contents, dtype.numpy)
        storage = hooks.with_hook(Call.run, lambda: backend.from_numpy(array))
        return Buffer(dtype, array.size, "", storage, is_constant=True)

    def overlap_is_known(first: Buffer, second: Buffer) -> bool:
        if first is second or (first.storage and second.storage):
            return True
        are_outside = all(each.storage or each in inputs for each in (first, second))
        return not (graph.may_share(first, second) or (inputs_may_alias and are_outside))

    def calls_of(node: Node) -> list[Node]:
        if not (default := _composed_default(node, backend)):
            return [node]
        if not all(overlap_is_known(dst.buffer, other.buffer) for dst in node.writes for other in node.values):
            return [node]
        expansion = _Expansion(node, backend, constant)
        try:
            expansion.run(default)
        except _TooManyCallsError:
            return [node]
        return expansion.nodes if expansion.allocates else [node]

    nodes = [each for node in graph.nodes for each in calls_of(node)]
    return graph if nodes == graph.nodes else graph.with_nodes(nodes)
