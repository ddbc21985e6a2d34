"""Every case, one file for each op family. An id is op/dtype/label, and seeds its case's data."""

import functools

from xnpy.conformance.case import Case
from xnpy.conformance.cases import (
    assembly,
    attention,
    convolution,
    copies,
    elementwise,
    fused,
    fused_products,
    gemm,
    hazards,
    indexing,
    large,
    life_cycle,
    norms,
    parameters,
    programs,
    quantized,
    random,
    reductions,
    refusals,
    resampling,
    rope,
    scaled,
    storage,
    strided_indexing,
)
from xnpy.core.rules import OPS


@functools.cache
def all_cases() -> tuple[Case, ...]:
    """Every case, grouped by op."""
    families = (
        storage, random, elementwise, copies, indexing, gemm, scaled, quantized, norms, rope, attention, reductions,
        convolution, resampling, fused, programs, fused_products, strided_indexing, assembly,
    )  # fmt: skip
    ordinary = [case for family in families for case in family.cases()]
    derived = [*parameters.cases(ordinary), *refusals.cases(ordinary)]
    cases = [*ordinary, *derived, *hazards.cases(), *life_cycle.cases(), *large.cases()]
    order = {op: index for index, op in enumerate(("name", "is_available", "synchronize", "capture", *OPS))}
    return tuple(sorted(cases, key=lambda case: order[case.op]))
