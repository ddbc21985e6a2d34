"""Faults at the ends of a range: a size past what a grid's axis holds, and an option that is zero or tiny."""

import math

import numpy as np

from mutants.generated import with_few_kinds
from mutants.making import Base, changed, load, override, store
from xnpy.core.rules import OPS
from xnpy.plugin import accepts

_GRID = 65_535


def _grid(op, what, extent, cases="past-the-grid"):
    """Nothing is launched if `extent(**options)` is too much for a grid's second axis."""

    @accepts(options=OPS[op].options)
    def faulty(self, *buffers, **options):
        if extent(**options) <= _GRID:
            getattr(Base, op)(self, *buffers, **options)

    faulty.__name__ = f"has_a_grid_of_{what}"
    override(op, f"{op}/float32/{cases}", faulty)


for _op, _names in {
    "inplace_unary": ["count"], "bin_assign": ["count"], "reduce": ["inner"], "arg_reduce": ["inner"],
    "reduce_prod": ["outer"], "cumulative_prod": ["outer"], "cumulative_sum": ["inner"], "sort": ["outer", "inner"],
    "top_k": ["inner"], "gather": ["inner"], "index_add": ["inner"], "quantized_gemm": ["m"], "resample": ["inner"],
}.items():  # fmt: skip
    for _name in _names:
        _grid(_op, _name, lambda name=_name, **options: options[name])
for _op in ("attention", "extended_attention"):
    _grid(_op, "heads", lambda plan: plan.q.shape[0] * plan.q.shape[1])
for _op in ("conv2d", "conv_transpose2d"):
    _grid(_op, "images", lambda plan: plan.src.shape[0])
    _grid(_op, "channels", lambda plan: plan.dst.shape[1])
for _op in ("gather_strided", "scatter_strided"):
    _grid(_op, "lines", lambda plan, **_: math.prod(plan.picked.shape[:-1]))
for _op in ("gemm", "scaled_gemm"):
    _grid(_op, "rows", lambda plan: plan.m)
_grid("scaled_gemm", "columns", lambda plan: plan.n)
_grid("expert_gemm", "tokens", lambda plan: plan.src.shape[0])
_grid("rope", "steps", lambda plan, pos: plan.shape[2])
_grid("rope_and_cache", "steps", lambda plan, pos: plan.q.shape[2])
_grid("copy_strided", "rows", lambda dst_layout, src_layout: math.prod(dst_layout.shape[:-1]))
_grid("transpose", "matrices", lambda shape, **_: math.prod(shape[:-2]))
_grid("assemble", "rows", lambda plan: math.prod(plan.layouts[0].shape[:-1]))
_grid("sample", "rows", lambda rows, **_: rows, "declared-")
_grid("extended_attention", "sequences", lambda plan: 0 if plan.is_batched else plan.sequences, "declared-")


def _rows(plan):
    return math.prod(plan.shape[: -plan.row_axes]) if plan and plan.row_axes else 0


for _op, _what, _extent in (
    ("run_program", "rows", _rows),
    ("run_program", "lines", lambda plan: 0 if plan.row_axes else math.prod(plan.shape[:-1])),
    ("fused_product", "batches", lambda plan: plan.after.shape[0]),
    ("fused_product", "rows", lambda plan: plan.after.shape[1]),
    ("fused_product", "rows_before", lambda plan: _rows(plan.before)),
):
    with_few_kinds(
        f"has_a_grid_of_{_what}",
        f"{_op}/float32/past-the-grid",
        lambda self, plan, extent=_extent: extent(plan) <= _GRID and plan,
    )


def _option(op, what, name, change, dtype="float32"):
    """The option `name`, which may be a field of the plan, passes through `change`."""

    def faulty(self, *buffers, **options):
        if name in options:
            options[name] = change(options[name])
        else:
            options["plan"] = changed(options["plan"], **{name: change(getattr(options["plan"], name))})
        getattr(Base, op)(self, *buffers, **options)

    faulty.__name__ = f"{what}_{name}"
    override(op, f"{op}/{dtype}/zero-or-tiny", faulty)


for _op, _name, _default in (
    ("attention", "scale", 0.125), ("extended_attention", "scale", 0.125), ("add_rms_norm", "eps", 1e-5),
    ("rand_uniform", "up", 1.0), ("sample", "seed", 1),
):  # fmt: skip
    _option(_op, "has_a_default_for_a_zero", _name, lambda x, default=_default: x or default)
for _op, _name in (
    ("rms_norm", "eps"), ("layer_norm", "eps"), ("add_rms_norm", "eps"), ("attention", "scale"),
    ("extended_attention", "scale"), ("sample", "temperature"), ("scale_add", "scale"), ("scale_add", "add"),
    ("randn", "std"),
):  # fmt: skip
    _option(_op, "floors", _name, lambda x: 1e-12 if isinstance(x, float) and 0 < x < 1e-12 else x)
for _op in ("rms_norm", "layer_norm", "add_rms_norm"):
    _option(_op, "floors_a_zero", "eps", lambda x: x or 1e-12)
    _option(_op, "loses_below_float32", "eps", lambda x: x * (x > 1e-45), "float64")
_option("extended_attention", "drops_a_tiny", "softcap", lambda x: x if x and x > 1e-6 else None)


def _elu(name, change):
    def faulty(self, dst, src, *, kind, count, parameter=0.0):
        if kind != "elu":
            return Base.unary(self, dst, src, kind=kind, count=count, parameter=parameter)
        x = load(src, count)
        return store(dst, np.where(x > 0, x, change(parameter) * np.expm1(x)))

    faulty.__name__ = name
    override("unary", "unary/float32/zero-or-tiny", faulty, unary_kinds=Base.unary_kinds | {"elu"})


_elu("has_a_default_for_a_zero_parameter", lambda x: x or 1.0)
_elu("floors_parameter", lambda x: 1e-12 if 0 < x < 1e-12 else x)


def skips_src_for_a_zero_scale(self, dst, src, *, scale, add, count):
    if scale:
        return Base.scale_add(self, dst, src, scale=scale, add=add, count=count)
    return self.fill(dst, value=add, count=count)


override("scale_add", "scale_add/float32/zero-or-tiny", skips_src_for_a_zero_scale)
