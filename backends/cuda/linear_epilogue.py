"""Recognising the programs after a product that cuBLASLt can run itself."""

from typing import NamedTuple

from xnpy.core.layout import Layout
from xnpy.core.programs.plans import ProgramPlan


class LinearEpilogue(NamedTuple):
    """product + bias + residual, then perhaps relu. The first two are positions among the program's buffers."""

    bias: int | None
    residual: int | None
    has_relu: bool


def _is_bias(layout: Layout) -> bool:
    return all(
        n == 1 or stride == wanted for n, stride, wanted in zip(layout.shape, layout.strides, (0, 0, 1), strict=True)
    )


def as_linear(after: ProgramPlan) -> LinearEpilogue | None:
    steps, layouts = after.program.steps, after.layouts
    if after.writes > 1 or len(set(after.dtypes)) > 1 or not layouts[0].is_contiguous:
        return None
    loads = [i for i, step in enumerate(steps) if step.kind == "load"]
    (last,) = next(step.operands for step in steps if step.kind == "store")
    has_relu = steps[last].kind == "relu"
    pending, terms = [steps[last].operands[0] if has_relu else last], list[int]()
    while pending and len(terms) + len(pending) <= 3:
        if steps[position := pending.pop()].kind == "add":
            pending += steps[position].operands
        elif position in loads:
            terms.append(1 + loads.index(position))
        else:
            return None
    bias = next((b for b in terms if b > 1 and _is_bias(layouts[b])), None)
    residual = next((b for b in terms if b > 1 and b != bias and layouts[b].is_contiguous), None)
    is_all = not pending and sorted(terms) == sorted(b for b in (1, bias, residual) if b)
    return LinearEpilogue(bias, residual, has_relu) if is_all else None
