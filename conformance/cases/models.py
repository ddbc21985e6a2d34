"""Small whole models, eager and compiled. Each op's result is the next one's input, in memory that is used again."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, TypeAlias

import numpy as np

from xnpy import nn
from xnpy.conformance.case import Case, NotOfferedError, Scenario, label, ordered, require
from xnpy.conformance.data import Random
from xnpy.conformance.operands import require_close
from xnpy.conformance.reference import models as reference
from xnpy.conformance.reference.models import HEAD_DIM, HEADS, KV_HEADS, LAYERS
from xnpy.conformance.tolerance import Expected, model_error, narrow, widen
from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, Array, DType, float32
from xnpy.core.errors import CompileWarning
from xnpy.core.kinds import PRIMITIVE_UNARY_KINDS
from xnpy.core.layout import Shape
from xnpy.tensor import Tensor, casts, creation, elementary, elementwise, manipulation, quantized, reductions
from xnpy.tensor.compile import compile

Weights: TypeAlias = Mapping[str, Any]
Wrapper: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_CALLS: Final = 6
"""A compiled function runs once, is recorded once, and is replayed from then on."""
_CALL_AFTER_A_WRITE: Final = 4
_WORST_OVER_USUAL: Final = 8
"""How far one element's error may be above the root mean square that is allowed."""
_WIDTH, _INNER, _VOCABULARY, _CAPACITY = 192, 288, 1031, 48


def _heads(x: Tensor[Any], count: int) -> Tensor[Any]:
    return manipulation.permute_dims(manipulation.reshape(x, (*x.shape[:2], count, -1)), (0, 2, 1, 3))


def _merged(x: Tensor[Any]) -> Tensor[Any]:
    return manipulation.reshape(manipulation.permute_dims(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], -1))


def _decoder(w: Weights, tokens: Tensor[Any], pos: Tensor[Any]) -> Tensor[Any]:
    x, used = nn.embedding(tokens, w["embed"]), pos + tokens.shape[1]
    for layer in range(LAYERS):
        qkv = _heads(nn.linear(nn.rms_norm(x, w[f"norm{layer}"]), w[f"qkv{layer}"]), HEADS + 2 * KV_HEADS)
        q, k, v = qkv[:, :HEADS], qkv[:, HEADS:-KV_HEADS], qkv[:, -KV_HEADS:]
        caches = w[f"keys{layer}"], w[f"values{layer}"]
        q = nn.rope_and_cache(q, k, v, w["cos"], w["sin"], *caches, pos=pos)
        attended = _merged(nn.attention(q, *caches, causal=True, kv_len=used))
        normed, x = nn.add_rms_norm(nn.linear(attended, w[f"out{layer}"]), x, w[f"norm{layer}"])
        both = nn.linear(normed, w[f"up{layer}"])
        x = x + nn.linear(nn.gated_activation(both[..., :_INNER], both[..., _INNER:]), w[f"down{layer}"])
    pos += tokens.shape[1]
    return nn.linear(nn.rms_norm(x[:, -1]), w["embed"])


def _encoder(w: Weights, tokens: Tensor[Any], keep: Tensor[Any]) -> Tensor[Any]:
    x: Tensor[Any] = nn.embedding(tokens, w["embed"]) + w["positions"]
    mask = keep[:, None, None]
    for layer in range(LAYERS):
        q, k, v = (_heads(nn.linear(x, w[f"{part}{layer}"], w[f"bias{layer}"]), HEADS) for part in "qkv")
        if layer % 2:
            attended = nn.attention(q, k, v, mask)
        else:
            attended = nn.softmax(elementwise.where(mask, q @ k.mT * q.shape[-1] ** -0.5, -np.inf)) @ v
        x = nn.layer_norm(x + nn.linear(_merged(attended), w[f"out{layer}"]), w[f"norm{layer}"], w[f"bias{layer}"])
        x = x + nn.linear(nn.gelu(nn.linear(x, w[f"up{layer}"])), w[f"down{layer}"], w[f"bias{layer}"])
        centred = x - reductions.mean(x, axis=-1, keepdims=True)
        x = centred * elementary.rsqrt(reductions.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)
    x *= casts.astype(keep, x.dtype)[..., None]
    return x


def _convolution_block(w: Weights, image: Tensor[Any]) -> Tensor[Any]:
    x = nn.conv2d(image, w["stem"], stride=2, padding=1)
    x = nn.max_pool2d(nn.relu(nn.batch_norm(x, w["mean"], w["variance"], w["norm"], w["bias"])), 3, stride=2, padding=1)
    y = nn.silu(nn.group_norm(nn.conv2d(x, w["depthwise"], w["bias"], padding=1, groups=32), 4, w["norm"], w["bias"]))
    y = nn.conv2d(y * nn.sigmoid(reductions.mean(y, axis=(2, 3), keepdims=True)), w["pointwise"], w["bias"])
    x = nn.relu(x + nn.conv2d(y, w["embed"], padding=1))
    nearest = nn.upsample_nearest(x[:, :8], (2 * x.shape[2], 2 * x.shape[3]))
    return nearest + nn.conv_transpose2d(x, w["up"], stride=2)


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values * values)))


class _Model:
    """Weights on the device, and the same values in float64."""

    def __init__(self, backend: Backend[Any], dtype: DType, random: Random) -> None:
        self._backend, self._dtype, self._random = backend, dtype, random
        self.tensors: dict[str, Any] = {}
        self.arrays: dict[str, Array] = {}

    def tensor(self, values: Array) -> Tensor[Any]:
        return creation.asarray(values, device=self._backend)

    def rounded(self, values: Array) -> tuple[Tensor[Any], Array]:
        stored = narrow(values, self._dtype)
        return self.tensor(stored), widen(stored)

    def add(self, **weights: Array) -> None:
        for name, values in weights.items():
            self.tensors[name], self.arrays[name] = self.rounded(values)

    def add_matrices(self, **shapes: Shape) -> None:
        """With values that keep a product's result near 1."""
        self.add(**{name: self._random.normal(0, np.prod(each[1:]) ** -0.5, each) for name, each in shapes.items()})

    def quantize(self, name: str) -> None:
        self.tensors[name] = quantized.quantize(self.tensors[name], "q8_0")
        self.arrays[name] = widen(self.tensors[name].dequantize(float32).numpy())

    def before_call(self, number: int) -> None:
        """One weight is written in place, after the replays have begun."""
        if number == _CALL_AFTER_A_WRITE:
            new, self.arrays["embed"] = self.rounded(self._random.permutation(self.arrays["embed"]))
            self.tensors["embed"][...] = new

    def check(self, number: int, got: Tensor[Any], wanted: Array, *, is_quantized: bool = False) -> None:
        allowed = model_error(self._dtype, is_quantized=is_quantized) * _root_mean_square(wanted)
        result, when = got.numpy().ravel(), f"in call {number}: "
        require_close(result, Expected(wanted, _WORST_OVER_USUAL * allowed), self._dtype, when)
        error = _root_mean_square(widen(result) - wanted.ravel())
        require(error <= allowed, f"{when}the root mean square of the errors is {error:.3g}, above {allowed:.3g}")


def _decode(model: _Model, random: Random, wrap: Wrapper, *, batch: int, is_quantized: bool = False) -> None:
    """A decoder with a cache takes a prompt, and then a token at a time at a position that lies on the device."""
    angles = np.outer(np.arange(_CAPACITY), 1e4 ** -np.linspace(0, 1, HEAD_DIM // 2))
    model.add(cos=np.cos(angles), sin=np.sin(angles))
    model.add_matrices(embed=(_VOCABULARY, _WIDTH))
    for layer in range(LAYERS):
        matrices = {
            f"qkv{layer}": ((HEADS + 2 * KV_HEADS) * HEAD_DIM, _WIDTH), f"out{layer}": (_WIDTH, HEADS * HEAD_DIM),
            f"up{layer}": (2 * _INNER, _WIDTH), f"down{layer}": (_WIDTH, _INNER),
        }  # fmt: skip
        model.add_matrices(**matrices)
        for name in matrices if is_quantized else ():
            model.quantize(name)
        cache = batch, KV_HEADS, _CAPACITY, HEAD_DIM
        model.add(**{f"{name}{layer}": random.normal(size=cache) for name in ("keys", "values")})
        model.add(**{f"norm{layer}": random.uniform(0.5, 1.5, _WIDTH)})
    step, pos = wrap(_decoder), np.arange(batch) * 17
    on_device = model.tensor(pos)
    for number in range(_CALLS + 1):
        tokens = random.integers(0, _VOCABULARY, (batch, 1 if number else 21))
        model.before_call(number - 1)
        got = step(model.tensors, model.tensor(tokens), on_device)
        model.check(number, got, reference.decoder(model.arrays, tokens, pos), is_quantized=is_quantized)
        pos = pos + tokens.shape[1]


def _encode(model: _Model, random: Random, wrap: Wrapper) -> None:
    """An encoder takes padded batches. One layer has its attention written out, and each has one norm written out."""
    width, steps = 96, 21
    model.add(embed=random.normal(size=(_VOCABULARY, width)), positions=random.normal(size=(steps, width)))
    for layer in range(LAYERS):
        model.add_matrices(**{f"{name}{layer}": (width, width) for name in ("q", "k", "v", "out")})
        model.add_matrices(**{f"up{layer}": (_INNER, width), f"down{layer}": (width, _INNER)})
        model.add(**{f"norm{layer}": random.uniform(0.5, 1.5, width), f"bias{layer}": random.normal(0, 0.3, width)})
    encode = wrap(_encoder)
    for number in range(_CALLS):
        tokens = random.integers(0, _VOCABULARY, (3, steps))
        keep = np.arange(steps) <= random.integers(0, steps, (3, 1))
        model.before_call(number)
        got = encode(model.tensors, model.tensor(tokens), model.tensor(keep))
        model.check(number, got, reference.encoder(model.arrays, tokens, keep))


def _convolve(model: _Model, random: Random, wrap: Wrapper) -> None:
    """A stem, a residual block with a depthwise convolution and a gate, and an upsampling take batches of images."""
    model.add_matrices(stem=(32, 3, 3, 3), depthwise=(32, 1, 3, 3), pointwise=(32, 32, 1, 1), embed=(32, 32, 3, 3))
    model.add_matrices(up=(32, 8, 2, 2))
    model.add(mean=random.normal(0, 0.3, 32), bias=random.normal(0, 0.3, 32))
    model.add(variance=random.uniform(0.5, 1.5, 32), norm=random.uniform(0.5, 1.5, 32))
    block = wrap(_convolution_block)
    for number in range(_CALLS):
        on_device, image = model.rounded(random.normal(size=(2, 3, 37, 44)))
        model.before_call(number)
        model.check(number, block(model.tensors, on_device), reference.convolution_block(model.arrays, image))


def _case(name: str, dtype: DType, use: Callable[..., None], is_compiled: bool, **options: Any) -> Scenario:
    def run(backend: Backend[Any], dtype: DType, random: Random) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CompileWarning)
            use(_Model(backend, dtype, random), random, compile if is_compiled else lambda each: each, **options)
        for warning in caught:
            if warning.category is CompileWarning:
                raise NotOfferedError(f"the results are right, but {warning.message}")

    run.__doc__, id = use.__doc__, f"model/{dtype}/{label(name, 'compiled' if is_compiled else 'eager')}"
    return Scenario(id, "model", dtype, run, unary_kinds=PRIMITIVE_UNARY_KINDS)


def cases() -> Iterator[Case]:
    for dtype in ordered(FLOATS):
        for is_compiled in (False, True):
            case = functools.partial(_case, dtype=dtype, is_compiled=is_compiled)
            yield case("decoder,batch=1", use=_decode, batch=1)
            yield case("decoder,batch=2", use=_decode, batch=2)
            yield case("decoder,q8_0", use=_decode, batch=1, is_quantized=True)
            yield case("encoder", use=_encode)
            yield case("convolution-block", use=_convolve)
