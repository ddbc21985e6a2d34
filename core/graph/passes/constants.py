"""Working out once what is the same in every run, such as the scalar in `x / 2`."""

from typing import Final

from xnpy.core import hooks
from xnpy.core.graph.graph import Buffer, Graph, Node
from xnpy.core.graph.running import run_checked
from xnpy.core.hooks import Call

_MOST_BYTES: Final = 4096
"""Larger values are not folded, as a constant keeps its memory while temporaries share theirs."""


def fold_constants(graph: Graph) -> Graph:
    """Run the nodes that read only constants now, and keep their results as constants."""
    ports = set(graph.ports)
    folded: dict[Buffer, Buffer] = {}
    now, later = list[Node](), list[Node]()

    def can_fold(buffer: Buffer) -> bool:
        is_temporary = not buffer.storage and buffer not in ports
        return is_temporary and graph.write_counts[buffer] == 1 and buffer.bytes <= _MOST_BYTES

    for node in graph.nodes:
        reads_constants = all(value.buffer.is_constant or value.buffer in folded for value in node.reads)
        folds = reads_constants and node.is_pure and all(can_fold(value.buffer) for value in node.writes)
        if folds:
            for buffer in (value.buffer for value in node.writes):
                folded[buffer] = Buffer(buffer.dtype, buffer.count, buffer.line, is_constant=True)
        if any(value.buffer in folded for value in node.values):
            node = node.with_values(each._replace(buffer=folded.get(each.buffer, each.buffer)) for each in node.values)
        (now if folds else later).append(node)

    def compute() -> None:
        for constant in folded.values():
            constant.storage = graph.backend.alloc_uninit(constant.dtype, count=constant.count)
        run_checked(graph.with_nodes(now), {})

    if not folded:
        return graph
    hooks.with_hook(Call.run, compute)
    return graph.with_nodes(later)
