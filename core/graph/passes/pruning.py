"""Dropping the nodes whose results nothing needs."""

from collections.abc import Container, Iterable

from xnpy.core.graph.graph import Buffer, Graph, Node, whole


def nodes_behind(graph: Graph, wanted: Iterable[Buffer], given: Container[Buffer] = ()) -> list[Node]:
    """The nodes that the `wanted` buffers depend on, other than through the `given` ones."""
    needed = {graph.writer(graph.final(whole(buffer))) for buffer in wanted}
    nodes = []
    for node in reversed(graph.nodes):
        if node in needed and any(value.buffer not in given for value in node.writes):
            needed.update(graph.needs(node))
            nodes.append(node)
    return nodes[::-1]


def pruned(graph: Graph, wanted: Iterable[Buffer]) -> Graph:
    return graph.with_nodes(nodes_behind(graph, wanted))
