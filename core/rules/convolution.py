"""The rule that the four convolutions share."""

import functools

from xnpy.core.defaults.convolution import tap_by_tap
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.plans import Conv, ConvTranspose
from xnpy.core.rules.checks import AnyBackend, Method, Rule, plan_of, separate, strided_separate, target
from xnpy.core.storage import Storage


def convolution(op: str, run: Method) -> Method:
    plan_class = ConvTranspose if "transpose" in op else Conv
    rank = 3 if op.endswith("1d") else 4

    def checked(
        backend: AnyBackend,
        dst: Storage,
        src: Storage,
        weight: Storage,
        bias: Storage | None = None,
        /,
        *,
        plan: Conv | ConvTranspose,
    ) -> None:
        plan_of(op, plan, plan_class)
        written = plan.dst
        if len(written.shape) != rank:
            raise ArgumentError(needs(op, "x", f"of rank {rank}", f"shape {plan.src.shape}"))
        channels = written.shape[1]
        same = (target(op, "dst", backend, dst, FLOATS, written.size),)
        strided_separate(op, "src", backend, src, same, plan.src, dst, written)
        strided_separate(op, "weight", backend, weight, same, plan.weight, dst, written)
        if bias is not None:
            separate(op, "bias", backend, bias, same, channels, dst, written.size)
        if written.size and plan.src.size and plan._is_far_flung:
            tap_by_tap(backend, dst, src, weight, bias, plan.as_2d())
        elif written.size and plan.src.size:
            run(backend, dst, src, weight, bias, plan=plan)
        elif written.size:
            only_bias = 0 if bias is None else View.dense(backend, bias, channels, *[1] * (rank - 2))
            View(backend, dst, written).assign(only_bias)

    return checked


RULES: dict[str, Rule] = {
    op: functools.partial(convolution, op) for op in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
}
