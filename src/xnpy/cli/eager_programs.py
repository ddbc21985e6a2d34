"""The programs that the array functions run, so that `xnpy compile` can build their kernels ahead."""

import operator
from collections.abc import Iterable
from typing import Any

import xnpy
from xnpy import Backend, Tensor, nn
from xnpy.backends.as_programs import add_rms_norm_plan, gated_activation_plan
from xnpy.core import hooks
from xnpy.core.dtypes import FLOATS, DType, float32
from xnpy.core.kinds import GATE_KINDS, UNARY_KINDS
from xnpy.core.programs import formulas
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import WITH_PARAMETER
from xnpy.tensor.composed import evaluate

_CHANNELS = 32


def _on_integers(x: Tensor[Any]) -> None:
    for divisor in (x, 3):
        xnpy.floor_divide(x, divisor)
        xnpy.remainder(x, divisor)
    xnpy.pow(x, 3)


def _on_floats(x: Tensor[Any]) -> None:
    for function in (xnpy.isinf, xnpy.isfinite, nn.leaky_relu, nn.softplus, nn.hardsigmoid, nn.hardswish, nn.mish):
        function(x)
    nn.prelu(x, x[0, :, 0, 0])
    mask = xnpy.empty(x.shape, dtype=xnpy.bool, device=x.device)
    for formula in (formulas.kept_where, formulas.replaced_where):
        evaluate("where", formula, x, mask, 0.0)
    # These programs replace the dense ops when x has gaps between its rows.
    evaluate("scale_add", formulas.scale_add, x, 2.0, 1.0)
    for kind in UNARY_KINDS:
        evaluate(kind, formulas.function, x, kind, 1.5 if kind in WITH_PARAMETER else None)
    for axis in (1, -1):
        for along in (nn.softmax, nn.log_softmax, nn.normalize, xnpy.var, xnpy.std):
            along(x, axis=axis)
    for dtype in dict.fromkeys((x.dtype, x.dtype.compute)):
        vector = xnpy.empty(_CHANNELS, dtype=dtype, device=x.device)
        for affine in ((), (vector, vector)):
            nn.batch_norm(x, vector, vector, *affine)
            nn.group_norm(x, 4, *affine)


def _on_halves(x: Tensor[Any]) -> None:
    comparisons = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
    for function in (*comparisons, xnpy.divide, xnpy.maximum, xnpy.minimum):
        function(x, 2.0)
    xnpy.divide(2.0, x)
    nn.linear(x, x[0, 0], xnpy.empty(x.shape[2], dtype=float32, device=x.device))


def _of_fused_ops(dtype: DType) -> list[ProgramPlan]:
    rows, cols = 32, 128
    norms = [add_rms_norm_plan(dtype, parameters, rows, cols, 0.0) for parameters in (dtype, dtype.compute)]
    return norms + [gated_activation_plan(dtype, kind, rows, cols, cols, cols) for kind in GATE_KINDS]


def eager_plans(dtypes: Iterable[DType]) -> list[ProgramPlan]:
    """The plans that the array functions run on a dense tensor of each of `dtypes`. Nothing is computed."""
    plans: dict[ProgramPlan, None] = {}

    def note(call: hooks.Call) -> Any:
        if call.method.op.name == "run_program":
            plans[call.keywords["plan"]] = None
        return None if call.writes else call.run()

    def call_all() -> None:
        for dtype in dtypes:
            x = xnpy.empty((4, _CHANNELS, 32, 128), dtype=dtype, device="numpy")
            xnpy.clip(x, 0, 1)
            (_on_floats if dtype.is_float else _on_integers)(x)
            if dtype.is_half:
                _on_halves(x)
            if dtype.is_float:
                plans.update(dict.fromkeys(_of_fused_ops(dtype)))

    hooks.with_hook(note, call_all)
    return list(plans)


def run_biased_products(backend: Backend[Any]) -> None:
    """Run `linear` with a bias, which a backend may add as a program inside the product."""
    for dtype in FLOATS:
        x = xnpy.zeros((_CHANNELS, _CHANNELS), dtype=dtype, device=backend)
        for bias in (x[0], xnpy.astype(x[0], dtype.compute)):
            nn.linear(x, x, bias)
