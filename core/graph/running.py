"""Running a graph the plain way: call by call, each through its rule and this thread's hook."""

from collections.abc import Iterable, Mapping, Sequence

from xnpy.core import hooks
from xnpy.core.graph.graph import Buffer, Graph, Node, Value
from xnpy.core.graph.memory_plan import plan_memory
from xnpy.core.hooks import Call
from xnpy.core.storage import AnyBackend, Storage


def storage_of(value: Value, backend: AnyBackend, memory: Mapping[Buffer, Storage]) -> Storage:
    storage = value.buffer.storage or memory[value.buffer]
    if value.offset or storage.length > value.buffer.count:
        storage = backend.slice(storage, offset=value.offset, count=value.layout.stop)
    return storage


def bound(node: Node, backend: AnyBackend, memory: Mapping[Buffer, Storage]) -> Call:
    """The node's call, on the memory of its buffers."""
    return Call(node.method, backend, *node.operands(lambda value: storage_of(value, backend, memory)))


def with_new_results(graph: Graph, inputs: Sequence[Storage]) -> dict[Buffer, Storage]:
    """A storage for each port: the given ones for the inputs, and new ones for the results."""
    results = (graph.backend.alloc_uninit(buffer.dtype, count=buffer.count) for buffer in graph.results)
    return dict(zip(graph.ports, (*inputs, *results), strict=True))


def _run_checked(nodes: Iterable[Node], backend: AnyBackend, memory: Mapping[Buffer, Storage]) -> None:
    previous = hooks.this_thread.replayed
    try:
        for node in nodes:
            hooks.this_thread.replayed = node
            _, _, arguments, keywords = bound(node, backend, memory)
            node.method.checked(backend, *arguments, **keywords)
    finally:
        hooks.this_thread.replayed = previous


def run_checked(graph: Graph, given: Mapping[Buffer, Storage]) -> None:
    """Run the nodes on the `given` storages and on new temporaries. Under a tracer, this records them again."""
    _run_checked(graph.nodes, graph.backend, {**given, **plan_memory(graph, given)})


def check(nodes: Iterable[Node], backend: AnyBackend, memory: Mapping[Buffer, Storage]) -> None:
    """Raise what the nodes' rules would, and write nothing."""

    def skip_writes(call: Call) -> object:
        return None if call.writes else call.run()

    hooks.with_hook(skip_writes, lambda: _run_checked(nodes, backend, memory))
