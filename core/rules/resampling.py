"""Rules for pooling and upsampling."""

import functools
import math

from xnpy.core.dtypes import ALL, FLOATS
from xnpy.core.layout import Shape
from xnpy.core.plans import Pool
from xnpy.core.rules.checks import AnyBackend, Method, Rule, not_empty, plan_of, separate, target
from xnpy.core.scalars import as_size
from xnpy.core.storage import Storage


def pool(op: str, run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, plan: Pool) -> None:
        plan_of(op, plan, Pool)
        dtype = target(op, "dst", backend, dst, FLOATS, plan.dst.size)
        separate(op, "src", backend, src, (dtype,), plan.src.size, dst, plan.dst.size)
        if plan.dst.size:
            run(backend, dst, src, plan=plan)

    return checked


def _has_results(op: str, backend: AnyBackend, dst: Storage, src: Storage, planes: int, old: Shape, new: Shape) -> bool:
    written = planes * math.prod(new)
    dtype = target(op, "dst", backend, dst, ALL, written)
    separate(op, "src", backend, src, (dtype,), planes * math.prod(old), dst, written)
    if written:
        not_empty(op, "the size of src", old)
    return written > 0


def upsample_nearest1d(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, rows: int, width: int, dst_width: int) -> None:
        op = "upsample_nearest1d"
        rows, width, dst_width = (
            as_size(op, "rows", rows),
            as_size(op, "width", width),
            as_size(op, "dst_width", dst_width),
        )
        if _has_results(op, backend, dst, src, rows, (width,), (dst_width,)):
            run(backend, dst, src, rows=rows, width=width, dst_width=dst_width)

    return checked


def upsample_nearest2d(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        src: Storage,
        /,
        *,
        planes: int,
        height: int,
        width: int,
        dst_height: int,
        dst_width: int,
    ) -> None:
        op = "upsample_nearest2d"
        planes, height, width = (
            as_size(op, "planes", planes),
            as_size(op, "height", height),
            as_size(op, "width", width),
        )
        dst_height, dst_width = as_size(op, "dst_height", dst_height), as_size(op, "dst_width", dst_width)
        if _has_results(op, backend, dst, src, planes, (height, width), (dst_height, dst_width)):
            run(
                backend, dst, src, planes=planes, height=height, width=width, dst_height=dst_height, dst_width=dst_width
            )

    return checked


RULES: dict[str, Rule] = {
    **{op: functools.partial(pool, op) for op in ("avg_pool2d", "max_pool2d")},
    "upsample_nearest1d": upsample_nearest1d,
    "upsample_nearest2d": upsample_nearest2d,
}
