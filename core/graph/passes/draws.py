"""A draw without a seed takes entropy from the host, which no backend can capture."""

from xnpy.core.entropy import write_fresh_offset
from xnpy.core.graph.graph import Graph


def hoist_draws(graph: Graph) -> Graph:
    """Take all the entropy first, so that the other nodes stay in one stretch."""
    nodes = sorted(graph.nodes, key=lambda node: node.method.run is not write_fresh_offset)
    return graph if nodes == graph.nodes else graph.with_nodes(nodes)
