"""What exporters write out as many nodes, and `xnpy.nn` has as one function.

`xnpy.compile` would join most of these too, but only for a shape that comes again.
"""

from xnpy.onnx.fusion import attention, layers, patterns
from xnpy.onnx.graph import Graph
from xnpy.onnx.running import Values


def fuse(graph: Graph, constants: Values) -> Graph:
    return patterns.fused(graph, constants, [attention.attention, *layers.FUSIONS])
