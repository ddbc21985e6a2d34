"""Every case, with a file for each family of ops or kind of fault. An id is op/dtype/label, and seeds the case's data.

A story is a scenario about one call: it makes that call among other work, such as earlier calls or later writes.
"""

import functools
from typing import Final

from xnpy.conformance.case import Case
from xnpy.conformance.cases import (
    aliasing,
    assembly,
    attention,
    call_order,
    chains,
    convolution,
    copies,
    elementwise,
    experts,
    extended_attention,
    fused,
    fused_products,
    gemm,
    grids,
    hazards,
    indexing,
    large,
    leaks,
    life_cycle,
    lookalikes,
    many_options,
    memory,
    models,
    norms,
    parameters,
    program_steps,
    programs,
    quantized,
    random,
    real_layers,
    real_sizes,
    reductions,
    refusals,
    replays,
    resampling,
    rope,
    sampling,
    scalars,
    scaled,
    searching,
    sharing,
    state,
    storage,
    strided_indexing,
    successions,
    twins,
    typical,
    unmerged,
    zero_or_tiny,
)
from xnpy.core.rules import OPS

_OTHER_MEMBERS: Final = (
    "name", "is_available", "synchronize", "capture", "memory_stats", "release_memory", "lend", "borrow", "adopt"
)  # fmt: skip


@functools.cache
def all_cases() -> tuple[Case, ...]:
    """Every case, grouped by op."""
    families = (
        storage, random, elementwise, copies, indexing, gemm, scaled, quantized, norms, rope, attention, reductions,
        searching, convolution, resampling, fused, programs, fused_products, strided_indexing, assembly,
        extended_attention, experts, sampling,
    )  # fmt: skip
    ordinary = [case for family in families for case in family.cases()]
    with_variants = list(typical.calls())
    usual = [each.call for each in with_variants]
    cases = [
        *ordinary, *parameters.cases(ordinary), *refusals.cases(ordinary), *hazards.cases(), *life_cycle.cases(),
        *program_steps.cases(), *real_sizes.cases(), *many_options.cases(), *aliasing.cases(with_variants, ordinary),
        *state.cases(with_variants, ordinary), *replays.cases(with_variants, ordinary), *call_order.cases(usual),
        *leaks.cases(usual), *memory.cases(), *sharing.cases(), *models.cases(), *chains.cases(), *real_layers.cases(),
        *successions.cases(usual), *lookalikes.cases(), *twins.cases(), *grids.cases(), *scalars.cases(),
        *zero_or_tiny.cases(), *unmerged.cases(), *large.cases(),
    ]  # fmt: skip
    order = {op: index for index, op in enumerate((*_OTHER_MEMBERS, *OPS, "model"))}
    return tuple(sorted(cases, key=lambda case: order[case.op]))
