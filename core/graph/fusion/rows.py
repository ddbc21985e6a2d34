"""When a host's own op along rows is better left as it is."""

from typing import Final

from xnpy.core.graph.fusion.formula import Formula
from xnpy.core.graph.fusion.kernels import Kernel
from xnpy.core.graph.fusion.timeline import Timeline
from xnpy.core.kinds import REDUCE_KINDS
from xnpy.core.storage import is_host

_NORMS: Final = frozenset({"rms_norm", "add_rms_norm", "layer_norm"})


def _is_between_products(timeline: Timeline, kernel: Kernel) -> bool:
    makers = (timeline[i] for buffer, _ in kernel.reads for i in timeline.writers(buffer)[:1])
    users = (timeline[i] for buffer, _ in kernel.writes for i in timeline.readers(buffer)[:1])
    return any(each.product for each in makers) and any(each.product for each in users)


def _only_reduces_columns(formula: Formula) -> bool:
    """Whether its one reduction runs down the columns of a tensor that is in memory anyway."""
    sources = [formula.steps[step.operands[0]] for step in formula.steps if step.kind in REDUCE_KINDS]
    return len(sources) == 1 and sources[0].kind == "load" and sources[0].footprint.strides[-1] != 1


def pays(timeline: Timeline, joined: Kernel) -> bool:
    """Whether a joined kernel should be faster than its parts.

    A host saves no launch by joining, and runs a program as one loop after another. That is no faster than its own
    softmax, norm or reduction down columns with a program on either side, and far slower for short or very long rows.
    Yet a softmax between two products is joined, since `join_attention` looks for that.
    """
    if not joined.formula or not joined.formula.row_axes or not is_host(timeline.backend):
        return True
    own = {node.method.op.name for node in joined.parts if node.method.route}
    if "softmax" in own and not _is_between_products(timeline, joined):
        return False
    has_reduction = any(name.startswith("reduce") for name in own)
    return not own & _NORMS and not (has_reduction and _only_reduces_columns(joined.formula))
