"""Each pass takes a graph and returns one."""

from xnpy.core.graph.graph import Graph
from xnpy.core.graph.passes.constants import fold_constants
from xnpy.core.graph.passes.draws import hoist_draws
from xnpy.core.graph.passes.expansion import expand_defaults
from xnpy.core.graph.passes.results import separate_results


def prepared(graph: Graph) -> Graph:
    """A traced graph, ready to run."""
    return hoist_draws(fold_constants(separate_results(graph)))


def fuse(graph: Graph) -> Graph:
    """The same work in fewer kernels. The import waits, so that a program that compiles nothing never pays for it."""
    from xnpy.core.graph import fusion

    return fusion.fuse(graph)


def compiled(graph: Graph) -> Graph:
    """A graph that was traced while it ran, fused and ready to run. Its results are the function's own."""
    fused = fuse(graph)
    # Fusion comes first too, as the backend may take an op in a fused kernel although it lacks the op itself.
    if graph.backend.step_kinds and (expansion := expand_defaults(fused)) is not fused:
        fused = fuse(expansion)
    return hoist_draws(fold_constants(fused))


def expanded(graph: Graph, *, inputs_may_alias: bool = False) -> Graph:
    """A prepared or compiled graph as a schedule runs it: the graph has the temporaries and constants of defaults."""
    expansion = expand_defaults(graph, inputs_may_alias=inputs_may_alias)
    return graph if expansion is graph else fold_constants(expansion)
