"""Each pass takes a graph and returns one."""

from xnpy.core.graph.graph import Graph
from xnpy.core.graph.passes.constants import fold_constants
from xnpy.core.graph.passes.draws import hoist_draws
from xnpy.core.graph.passes.results import separate_results


def prepared(graph: Graph) -> Graph:
    """A traced graph, ready for a schedule."""
    return hoist_draws(fold_constants(separate_results(graph)))


def fuse(graph: Graph) -> Graph:
    """The same work in fewer kernels. The import waits, so that a program that compiles nothing never pays for it."""
    from xnpy.core.graph import fusion

    return fusion.fuse(graph)


def compiled(graph: Graph) -> Graph:
    """A graph that was traced while it ran, fused and ready for a schedule. Its results are the function's own."""
    return hoist_draws(fold_constants(fuse(graph)))
