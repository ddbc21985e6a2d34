"""A program step by step, and a fused product as its parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xnpy.core.defaults.host_steps import run_on_host
from xnpy.core.layout import Layout, dense
from xnpy.core.plans import Conv, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.storage import AnyBackend, Storage, spans_meet


def _kept(backend: AnyBackend, src: Storage, layout: Layout) -> Storage:
    copy: Storage = backend.alloc_uninit(src.dtype, count=layout.stop)
    backend.copy_strided(copy, src, dst_layout=layout, src_layout=layout)
    return copy


def run_program(backend: AnyBackend, buffers: Sequence[Storage], plan: ProgramPlan) -> None:
    # Imported late to keep `import xnpy` fast, as the built-in backends seldom need it.
    from xnpy.core.defaults.stepwise import ON_HOST, instructions_for

    storages: list[Any] = list(buffers)
    for dst, written in zip(buffers[: plan.writes], plan.layouts, strict=False):
        for i in range(plan.writes, len(buffers)):
            # Every load must see the old values, so a source that a destination overlaps is copied first.
            if spans_meet(dst, written.start, written.stop, buffers[i], plan.layouts[i].start, plan.layouts[i].stop):
                storages[i] = _kept(backend, buffers[i], plan.layouts[i])
    for op, operands, keywords, scalars, dying in instructions_for(plan):
        if scalars:
            keywords = keywords | {name: plan.scalars[position] for name, position in scalars}
        run: Callable[..., Any] = functools.partial(run_on_host, backend) if op is ON_HOST else getattr(backend, op)
        storages.append(run(*[storages[i] if type(i) is int else i for i in operands], **keywords))
        for i in dying:
            storages[i] = None


def fused_product(backend: AnyBackend, buffers: Sequence[Storage], plan: FusedProduct) -> None:
    (before, lhs, rhs, destinations, sources), product, after = plan.split(buffers), plan.product, plan.after
    if plan.before:
        backend.run_program(*before, plan=plan.before)
    result = backend.alloc_uninit(plan.dtype, count=product.dst.size)
    if isinstance(product, Conv):
        backend.conv2d(result, lhs, rhs, plan=product)
    elif not isinstance(product, Gemm):
        backend.conv_transpose2d(result, lhs, rhs, plan=product)
    else:
        if product.dst.stop > product.dst.size:
            # Nobody sees where the result lies, so gaps in it need no memory.
            product, after = Gemm(product.lhs, product.rhs), after._reading_first(dense(after.shape))
        backend.gemm(result, lhs, rhs, plan=product)
    backend.run_program(*destinations, result, *sources, plan=after)
