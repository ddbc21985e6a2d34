"""softmax(q @ k.mT * scale + mask) @ v, in the forms that PyTorch's two exporters give it."""

import math
from typing import Any, Final, NamedTuple

import xnpy
from xnpy import Tensor
from xnpy.onnx.fusion.patterns import AnyOf, Named, OnHost, Op, Pattern, fusion, optional
from xnpy.onnx.graph import Body
from xnpy.onnx.masking import attend, is_low
from xnpy.onnx.operators.shapes import broadcasts_to, shape_for
from xnpy.onnx.values import FLOATS, Host

_HIDING: Final = -1e4
"""A score this low has no weight beside a real one, so any lower one may take its place."""


def _number(x: Host, rank: int) -> float:
    """NaN if it is not one number."""
    return float(x.item()) if x.size == 1 and x.ndim <= rank else math.nan


class _Heads(NamedTuple):
    """Keys or values, whose heads may be repeated until each query head has its own."""

    x: Tensor[Any] | None
    expansion: list[int] | None
    shape: list[int] | None

    @staticmethod
    def pattern(name: str) -> Pattern:
        x = Named(f"{name}.x")
        expanded = Op("Expand", Op("Unsqueeze", x, 2), OnHost(f"{name}.expansion"))
        return AnyOf(Op("Reshape", expanded, OnHost(f"{name}.shape")), x)

    def repeated_shape(self, x: Tensor[Any]) -> tuple[int, ...] | None:
        """None if the nodes do something else."""
        if self.expansion is None or self.shape is None:
            return x.shape
        if x.ndim != 4 or len(self.expansion) != 5:
            return None
        (batch, heads, *rest), times = x.shape, self.expansion[2]
        expanded, repeated = (batch, heads, times, *rest), (batch, heads * times, *rest)
        return (
            repeated
            if broadcasts_to(self.expansion, expanded) and shape_for(expanded, self.shape) == repeated
            else None
        )


class _Turning(NamedTuple):
    """How the keys are transposed: by one node, with their heads merged into the batch, or in some other way."""

    merged: list[int] | None
    restored: list[int] | None
    result: Tensor[Any] | None

    @staticmethod
    def pattern(k: Pattern) -> Pattern:
        matrices = Op("Transpose", Op("Reshape", k, OnHost("turning.merged")), perm=[0, 2, 1])
        in_three_steps = Op("Reshape", matrices, OnHost("turning.restored"))
        return AnyOf(Op("Transpose", k, perm=[0, 1, 3, 2]), in_three_steps, Named("turning.result"))

    def only_transposes(self, shape: tuple[int, ...]) -> bool:
        if self.merged is None or self.restored is None:
            return True
        *outer, keys, dim = shape
        has_merged = shape_for(shape, self.merged) == (count := math.prod(outer), keys, dim)
        return has_merged and shape_for((count, dim, keys), self.restored) == (*outer, dim, keys)


class _Scale(NamedTuple):
    of_q: Host | None
    of_k: Host | None
    of_scores: Host | None
    divisor: Host | None

    @staticmethod
    def pattern(q: Pattern, k: Pattern) -> Pattern:
        scores = Op("MatMul", optional("Mul", q, OnHost("scale.of_q")), optional("Mul", k, OnHost("scale.of_k")))
        return AnyOf(Op("Div", scores, OnHost("scale.divisor")), optional("Mul", scores, OnHost("scale.of_scores")))

    def number(self, rank: int) -> float:
        *factors, divisor = (1.0 if x is None else _number(x, rank) for x in self)
        return math.prod(factors) / (divisor or math.nan)


class _Cap(NamedTuple):
    """cap * tanh(scores / cap)"""

    divisor: Host | None
    factor: Host | None

    @staticmethod
    def pattern(scores: Pattern) -> Pattern:
        return AnyOf(Op("Mul", Op("Tanh", Op("Div", scores, OnHost("cap.divisor"))), OnHost("cap.factor")), scores)

    def number(self, rank: int) -> float | None:
        """NaN if it is not one positive number."""
        if self.divisor is None or self.factor is None:
            return None
        cap = _number(self.factor, rank)
        return cap if 0 < cap == _number(self.divisor, rank) < math.inf else math.nan


class _Mask(NamedTuple):
    added: Tensor[Any] | None
    bias: Tensor[Any] | None
    """A term before that one, as for relative positions."""
    kept: Tensor[Any] | None
    hidden: Tensor[Any] | None
    fill: Host | None

    @staticmethod
    def pattern(scores: Pattern) -> Pattern:
        fill = OnHost("mask.fill")
        choices = Op("Where", Named("mask.kept"), scores, fill), Op("Where", Named("mask.hidden"), fill, scores)
        twice = Op("Add", Op("Add", scores, Named("mask.bias")), Named("mask.added"))
        return AnyOf(twice, optional("Add", AnyOf(*choices, scores), Named("mask.added")))

    def suits(self, scores: tuple[int, ...], dtype: xnpy.DType) -> bool:
        """A fill is added in place of being chosen, so it must be so low that no score changes it."""
        fill = -math.inf if self.fill is None else _number(self.fill, len(scores))
        hides = fill <= _HIDING if self.added is None else is_low(fill, dtype)
        return hides and all(x is None or broadcasts_to(x.shape, scores) for x in self)

    def tensor(self, dtype: xnpy.DType) -> Tensor[Any] | None:
        if self.fill is None or (condition := self.hidden if self.kept is None else self.kept) is None:
            return self.added if self.added is None or self.bias is None else self.added + self.bias
        dtype = dtype.compute if self.added is None else dtype
        zero = xnpy.zeros((), dtype=dtype, device=condition.device)
        fill = xnpy.finfo(dtype).min if math.isfinite(self.fill.item()) else -math.inf
        bias = xnpy.where(condition, fill, zero) if self.kept is None else xnpy.where(condition, zero, fill)
        return bias if self.added is None else bias + self.added


def _in_float32(x: Pattern) -> Pattern:
    return AnyOf(Op("Cast", x, to=xnpy.float32), x)


def _pattern() -> Pattern:
    scores = _Scale.pattern(Named("q"), _Turning.pattern(_Heads.pattern("k")))
    weights = Op("Softmax", _in_float32(_Mask.pattern(_Cap.pattern(scores))), axis=Named("axis"))
    # Exporters give zeros to a query without keys, as `nn.attention` does.
    has_no_key = AnyOf(
        Op("IsNaN", weights), Op("Equal", Op("ReduceMax", Named("mask.added"), -1, keepdims=1), -math.inf)
    )
    return Op(
        "MatMul",
        optional("Cast", _in_float32(AnyOf(Op("Where", has_no_key, 0, weights), weights))),
        _Heads.pattern("v"),
    )


@fusion(_pattern())
def attention(
    q: Tensor[Any],
    k: _Heads,
    turning: _Turning,
    v: _Heads,
    scale: _Scale,
    cap: _Cap,
    mask: _Mask,
    *,
    axis: int,
    mask_parts: Body | None = None,
) -> Any:
    keys, values, rank = turning.result if k.x is None else k.x, v.x, q.ndim
    assert keys is not None and values is not None
    if not (rank in (3, 4) and keys.ndim == values.ndim == rank and axis in (-1, rank - 1) and q.dtype in FLOATS):
        return NotImplemented
    keys, factor, softcap = keys.mT if k.x is None else keys, scale.number(rank), cap.number(rank)
    shape = (*q.shape[:-2], keys.shape[-2], q.shape[-1])
    if not (
        q.size
        and values.dtype is q.dtype
        and math.isfinite(factor + (softcap or 0))
        and keys.shape[:-1] == values.shape[:-1]
        and k.repeated_shape(keys) == shape
        and v.repeated_shape(values) == (*shape[:-1], values.shape[-1])
        and turning.only_transposes(shape)
        and mask.suits((*q.shape[:-1], shape[-2]), q.dtype)
    ):
        return NotImplemented
    parts = mask_parts()[0] if mask_parts and mask.fill is None and mask.bias is None else None
    q, keys, values = (x if rank == 4 else x[None] for x in (q, keys, values))
    result = attend(q, keys, values, mask.tensor(q.dtype), parts, scale=factor, softcap=softcap)
    return result if rank == 4 else result[0]
