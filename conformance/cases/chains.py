"""One op after another, with no wait between. A backend that fuses them lazily must still write every result.

The oracle is the backend itself, made to read back and upload between the ops. Other cases judge each op alone.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, TypeAlias

import numpy as np

from xnpy import nn
from xnpy.conformance.case import Case, Scenario, label
from xnpy.conformance.data import Random
from xnpy.conformance.operands import require_close
from xnpy.conformance.tolerance import Expected, model_error, narrow, widen
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType, bfloat16, float16, float32
from xnpy.core.kinds import PRIMITIVE_UNARY_KINDS
from xnpy.core.layout import Shape
from xnpy.tensor import Tensor, casts, creation, elementwise, manipulation, reductions

Steps: TypeAlias = Mapping[str, Callable[[Tensor[Any], Mapping[str, Tensor[Any]]], Any]]
"""Each takes an input and the weights, and keeps the input's shape."""

_WIDTH, _CHANNELS, _SIDE = 64, 16, 8

_ANYWHERE: Final[Steps] = {
    "add": lambda x, w: x + w["other"],
    "mul": lambda x, w: x * w["other"],
    "scale": lambda x, w: x * 0.5,
    "relu": lambda x, w: nn.relu(x),
    "silu": lambda x, w: nn.silu(x),
    "gelu": lambda x, w: nn.gelu(x),
    "copy": lambda x, w: x.copy(),
}
_ON_TOKENS: Final[Steps] = {
    **_ANYWHERE,
    "bias": lambda x, w: x + w["vector"],
    "cast": lambda x, w: casts.astype(casts.astype(x, float32 if x.dtype.is_half else DType.int64), x.dtype),
    "mask": lambda x, w: elementwise.where(w["other"] > 0, x, -3.0),
    "centre": lambda x, w: x - reductions.mean(x, axis=-1, keepdims=True),
    "linear": lambda x, w: nn.linear(x, w["matrix"]),
    "linear-bias": lambda x, w: nn.linear(x, w["matrix"], w["vector"]),
    "matmul": lambda x, w: x @ w["matrix"],
    "softmax": lambda x, w: nn.softmax(x),
    "rms-norm": lambda x, w: nn.rms_norm(x, w["vector"]),
    "layer-norm": lambda x, w: nn.layer_norm(x, w["vector"], w["vector"]),
    "gate": lambda x, w: nn.gated_activation(x, w["other"]),
    "rope": lambda x, w: nn.rope(x, w["angles"], w["angles"]),
    "attention": lambda x, w: nn.attention(x, w["other"], w["other"]),
}
_ON_IMAGES: Final[Steps] = {
    **_ANYWHERE,
    "conv": lambda x, w: nn.conv2d(x, w["filters"], padding=1),
    "conv-bias": lambda x, w: nn.conv2d(x, w["filters"], w["channel"], padding=1),
    "channel-bias": lambda x, w: x + w["channel"][:, None, None],
    "batch-norm": lambda x, w: nn.batch_norm(x, w["channel"], w["variance"]),
    "group-norm": lambda x, w: nn.group_norm(x, 4),
    "max-pool": lambda x, w: nn.upsample_nearest(nn.max_pool2d(x, 2), (_SIDE, _SIDE)),
    "avg-pool": lambda x, w: nn.avg_pool2d(x, 3, stride=1, padding=1),
    "transpose": lambda x, w: manipulation.contiguous(x.mT),
}


def _weights(random: Random, shape: Shape) -> dict[str, Array]:
    return {
        "other": random.normal(size=shape),
        "vector": random.normal(1, 0.5, _WIDTH),
        "matrix": random.normal(0, _WIDTH**-0.5, (_WIDTH, _WIDTH)),
        "angles": random.uniform(-1, 1, (shape[2], _WIDTH // 2)),
        "filters": random.normal(0, 0.1, (_CHANNELS, _CHANNELS, 3, 3)),
        "channel": random.normal(size=_CHANNELS),
        "variance": random.uniform(0.5, 2, _CHANNELS),
    }


def _chained(backend: Backend[Any], dtype: DType, random: Random, *, steps: Steps, first: str, shape: Shape) -> None:
    """Each step in turn follows the first. The result between is read afterwards, dropped, or overwritten."""

    def uploaded(values: Array) -> Tensor[Any]:
        return creation.asarray(narrow(values, dtype), device=backend)

    def check(got: Tensor[Any], wanted: Array, what: str) -> None:
        slack = model_error(dtype) * (np.abs(wanted) + np.abs(wanted).mean()) / 4
        require_close(got.numpy().ravel(), Expected(wanted, slack), dtype, f"{what}: ")

    w = {name: uploaded(values) for name, values in _weights(random, shape).items()}
    x = uploaded(random.normal(0, 2, shape))
    between = widen(steps[first](x, w).numpy())
    for name, step in steps.items():
        after, kept = widen(step(uploaded(between), w).numpy()), steps[first](x, w)
        check(step(kept, w), after, f"{name} after {first}")
        check(kept, between, f"the result of {first}, once {name} has used it")
        check(step(steps[first](x, w), w), after, f"{name} after {first}, whose result is dropped")
        result = step(overwritten := steps[first](x, w), w)
        overwritten += w["other"]
        check(result, after, f"{name} after {first}, whose result is then added to")


def cases() -> Iterator[Case]:
    inputs = {
        "token": (_ON_TOKENS, (1, 1, 1, _WIDTH)),
        "prompt": (_ON_TOKENS, (1, 1, 9, _WIDTH)),
        "image": (_ON_IMAGES, (1, _CHANNELS, _SIDE, _SIDE)),
    }
    for dtype in (float16, bfloat16, float32):
        for name, (steps, shape) in inputs.items():
            for first in steps:
                run = functools.partial(_chained, steps=steps, first=first, shape=shape)
                run.__doc__, id = _chained.__doc__, f"model/{dtype}/{label('chain', name, first)}"
                yield Scenario(id, "model", dtype, run, unary_kinds=PRIMITIVE_UNARY_KINDS)
