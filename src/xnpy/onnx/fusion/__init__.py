"""What exporters write out as many nodes, and `xnpy.nn` has as one function.

`xnpy.compile` would join most of these too, but only for a shape that comes again.
"""

from xnpy.onnx.binding import Target
from xnpy.onnx.fusion import attention, layers, masks, measures, patterns
from xnpy.onnx.graph import Graph
from xnpy.onnx.running import Values


def fuse(graph: Graph, constants: Values, target: Target) -> Graph:
    graph = patterns.fused(graph, constants, [attention.attention, *layers.FUSIONS])
    graph = masks.with_mask_parts(graph, constants, target)
    return patterns.fused(graph, constants, measures.FUSIONS)
