"""Rewriting a graph into programs and fused products, where the backend's own code takes them.

A formula is a program while it is being fused, and its slots number the buffers that it uses. A kernel is a formula on
real buffers, perhaps after a product. The passes rewrite a timeline of kernels, and `fuse` gives their order.

kernels.py, translating.py, lowering.py        from nodes to kernels with formulas, and back
formula.py, merging.py, pieces.py, walks.py    the algebra of formulas, which is pure and cached
timeline.py                                    what may move past what, and what is still needed
rows.py                                        which ops along rows a host leaves as they are
the other files                                the passes
"""

from xnpy.core.definition import method_of
from xnpy.core.graph.fusion.attention import join_attention
from xnpy.core.graph.fusion.channels_last import prefers_channels_last, put_channels_last
from xnpy.core.graph.fusion.grouping import join_producers, join_products, join_siblings
from xnpy.core.graph.fusion.kernels import kernel_of, node_of
from xnpy.core.graph.fusion.operands import merge_heads, read_through_copies
from xnpy.core.graph.fusion.pools import expand_pools
from xnpy.core.graph.fusion.prologues import join_prologues
from xnpy.core.graph.fusion.timeline import Timeline
from xnpy.core.graph.graph import Graph


def fuse(graph: Graph) -> Graph:
    """The graph in fewer nodes. It leaves the same values in the inputs, outputs and buffers that have a storage."""
    backend = graph.backend
    if not any(method_of(type(backend), op).route for op in ("run_program", "fused_product")):
        return graph
    timeline = Timeline(graph, map(kernel_of, graph.nodes))
    if wants_channels_last := any(prefers_channels_last(kernel, backend) for kernel in timeline):
        expand_pools(timeline)
    read_through_copies(timeline)
    # Twice, so that `rsqrt(variance + eps)` joins its reduction before the program that broadcasts it can take it.
    join_producers(timeline, through_broadcasts=False)
    join_producers(timeline, through_broadcasts=True)
    if join_attention(timeline):
        read_through_copies(timeline)
        join_producers(timeline, through_broadcasts=False)
    merge_heads(timeline)
    if wants_channels_last:
        put_channels_last(timeline)
        read_through_copies(timeline)
        join_products(timeline)
        join_producers(timeline, through_broadcasts=False)
    join_products(timeline)
    join_siblings(timeline)
    join_prologues(timeline)
    return graph.with_nodes(node_of(kernel, backend) for kernel in timeline)
