"""The four convolutions, which share a rule."""

from typing import Final

from xnpy.core.defaults.view import View
from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.plans import Conv, ConvTranspose
from xnpy.core.rules.checks import separate, strided_separate, target
from xnpy.core.storage import AnyBackend, Storage


def _convolution(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    weight: Storage,
    bias: Storage | None,
    plan: Conv | ConvTranspose,
) -> bool:
    written, rank = plan.dst, 3 if op.endswith("1d") else 4
    if len(written.shape) != rank:
        raise ArgumentError(needs(op, "x", f"of rank {rank}", f"shape {plan.src.shape}"))
    channels = written.shape[1]
    same = (target(op, "dst", backend, dst, FLOATS, written.size),)
    strided_separate(op, "src", backend, src, same, plan.src, dst, written)
    strided_separate(op, "weight", backend, weight, same, plan.weight, dst, written)
    if bias is not None:
        separate(op, "bias", backend, bias, same, channels, dst, written.size)
    if written.size and not plan.src.size:
        only_bias = 0 if bias is None else View.dense(backend, bias, channels, *[1] * (rank - 2))
        View(backend, dst, written).assign(only_bias)
    return written.size * plan.src.size > 0


def _layouts(plan: Conv | ConvTranspose) -> list[Layout]:
    return [plan.dst, plan.src, plan.weight, dense(plan.dst.shape[1:2])]


FAR_FLUNG: Final = "far_flung"
_OPTIONS = {FAR_FLUNG: lambda plan: plan._is_far_flung}

OPS = (
    Op("conv1d", _convolution, _layouts, options=_OPTIONS, hands_to="conv2d"),
    Op("conv2d", _convolution, _layouts, options=_OPTIONS),
    Op("conv_transpose1d", _convolution, _layouts, options=_OPTIONS, hands_to="conv_transpose2d"),
    Op("conv_transpose2d", _convolution, _layouts, options=_OPTIONS),
)
