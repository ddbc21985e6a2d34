"""The programs that the cases run. Each costs a backend a compile, so they are few and large.

Ids name them, so none may change, and none is shared with the array functions. A new kind gets a new program.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from xnpy.conformance.cases.choices import stable_hash
from xnpy.conformance.cases.draws import Draws
from xnpy.core.dtypes import DType, Scalar, bfloat16, bool_, float16, float32, int32, uint8
from xnpy.core.programs.builder import Builder, Term
from xnpy.core.programs.program import Program, StepKind

_COMPARISONS: Final[tuple[StepKind, ...]] = ("eq", "ne", "lt", "le", "gt", "ge")
_BINARY: Final[tuple[StepKind, ...]] = ("maximum", "minimum", "add", "sub", "mul", "div")
FUNCTIONS: Final[dict[str, tuple[StepKind, ...]]] = {
    "primitives": ("cos", "sin", "sqrt", "exp", "log", "erf", "tanh", "floor", "ceil", "round", "rsqrt", "recip"),
    "activations": ("sigmoid", "relu", "silu", "gelu_erf", "gelu_tanh", "elu", "pow", "pow", "pow", "pow"),
}
ONLY_STEPS_ON_FLOATS: Final[tuple[StepKind, ...]] = ("atan2", "copysign", "fmod", "power")
ONLY_STEPS_ON_INTEGERS: Final[tuple[StepKind, ...]] = (
    "bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right", "power",
)  # fmt: skip
_PARAMETERS: Final = (0.3, 3.0, 0.5, -1.5, 0.0)
CAST_TO: Final = (
    "bool", "uint8", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64", "int8", "int16", "uint16",
    "uint64", "float8_e4m3fn", "float8_e5m2",
)  # fmt: skip


class Formula(NamedTuple):
    name: str
    dtype: DType
    program: Program
    scalars: tuple[Scalar, ...]


def _formula(write: Callable[..., None]) -> Callable[..., Formula]:
    @functools.cache
    def build(dtype: DType, *arguments: object) -> Formula:
        write(builder := Builder(), dtype, *arguments)
        return Formula(write.__name__.replace("_", "-"), dtype, builder.program(), tuple(builder.scalars))

    return build


def _loads(builder: Builder, *dtypes: DType) -> list[Term]:
    return [builder.load(dtype) for dtype in dtypes]


@_formula
def arithmetic(builder: Builder, dtype: DType) -> None:
    """Every step that is exact or nearly so. The comparisons are the bits of one byte."""
    x, y = _loads(builder, dtype, dtype)
    bits = [x.apply(kind, y).cast(uint8) * (1 << i) for i, kind in enumerate(_COMPARISONS)]
    functools.reduce(Term.__add__, bits).store(uint8)
    for kind in _BINARY[:2] if dtype is bool_ else _BINARY:
        x.apply(kind, y).store(dtype)
    x.keep(x.apply("lt", y), -0.0 if dtype.is_float else dtype.integer_range[-1]).store(dtype)
    if dtype is not bool_:
        for kind in ("abs", "neg", "sign"):
            x.apply(kind).store(dtype)
        # An integer must wrap after each step, and a float must round after each.
        (x * y - x.apply("sqr")).store(dtype)
        ((x * 3 + 0).cast(dtype) - x).apply("maximum", y).store(float32)
    x.cast(bool_).store(dtype)


@_formula
def functions(builder: Builder, dtype: DType, group: str) -> None:
    x, parameters = builder.load(dtype), iter(_PARAMETERS)
    for kind in FUNCTIONS[group]:
        (x.apply(kind, next(parameters)) if kind in ("elu", "pow") else x.apply(kind)).store(dtype)


@_formula
def stores(builder: Builder, dtype: DType) -> None:
    x = builder.load(dtype)
    for name in CAST_TO:
        x.store(DType[name])


@_formula
def round_trips(builder: Builder, dtype: DType) -> None:
    x = builder.load(dtype)
    for name in CAST_TO:
        x.cast(DType[name]).store(dtype)


@_formula
def apart(builder: Builder, dtype: DType, kinds: tuple[StepKind, ...]) -> None:
    """One result for each kind, with no step that the kind itself does not need."""
    x, y = _loads(builder, dtype, dtype)
    for kind in kinds:
        if kind == "where":
            x.keep(builder.load(bool_), y).store(dtype)
        elif kind in _COMPARISONS:
            x.apply(kind, y).store(bool_)
        elif kind in (*_BINARY, *ONLY_STEPS_ON_FLOATS, *ONLY_STEPS_ON_INTEGERS):
            x.apply(kind, y).store(dtype)
        else:
            x.apply(kind, *[0.3] * (kind in ("elu", "pow"))).store(dtype)


@_formula
def casts(builder: Builder, dtype: DType, targets: tuple[DType, ...], as_steps: bool) -> None:
    """A cast to each target: by a store in that dtype, or with `as_steps` by a cast step that is stored as `dtype`."""
    x = builder.load(dtype)
    for target in targets:
        x.cast(target).store(dtype) if as_steps else x.store(target)


@_formula
def constant(builder: Builder, dtype: DType) -> None:
    (builder.scalar(0.1, dtype) * 3.0).store(dtype)


@_formula
def chain(builder: Builder, dtype: DType) -> None:
    """Sources and destinations of three widths, one of which is loaded after a store."""
    x, y, keep = _loads(builder, dtype, float32, bool_)
    (scaled := x * y + 0.5).keep(keep, x).store(dtype)
    (scaled - builder.load(dtype)).store(float32)


@_formula
def seeded(builder: Builder, dtype: DType, seed: int) -> None:
    """Steps drawn at random, each on recent values. They keep clear of poles, near which any result would be right."""
    values = _loads(builder, dtype, dtype, float32)

    def drawn(count: int) -> int:
        return stable_hash(seed, len(builder.steps), count) % count

    steps: Sequence[Callable[[Term, Term], Term]] = (
        Term.__add__, Term.__sub__, Term.__mul__, lambda x, y: x / (y.apply("abs") + 1.5),
        lambda x, y: x.apply("maximum", y * 0.25), lambda x, y: x.keep(y.apply("gt", 0.1), y * -0.5),
        lambda x, y: x.apply("tanh") + y, lambda x, y: x.apply("silu") - y, lambda x, y: x.apply("sin") * y,
        lambda x, y: x.cast(bfloat16) + y, lambda x, y: x.cast(float16) - y,
        lambda x, y: (x.cast(int32) * 3).cast(float32) * 0.125 + y,
    )  # fmt: skip
    for _ in range(14):
        values.append(steps[drawn(len(steps))](values[-1], values[drawn(len(values) - 1)]))
    for value in values[7::4]:
        value.store(dtype)
    values[-1].store(float32)


@_formula
def masked_softmax(builder: Builder, dtype: DType) -> None:
    x, keep = _loads(builder, dtype, bool_)
    x = (x * 0.5).keep(keep, -math.inf)
    powers = (x - x.apply("max")).apply("exp")
    (powers / powers.apply("sum")).store(dtype)


@_formula
def statistics(builder: Builder, dtype: DType) -> None:
    x = builder.load(dtype)
    for kind in ("sum", "max", "min"):
        x.apply(kind).store(dtype)


@_formula
def layer_norm(builder: Builder, dtype: DType) -> None:
    x, weight, bias = _loads(builder, dtype, dtype, dtype)
    centred = x - x.apply("sum") / 1.0
    (centred * (centred.apply("sqr").apply("sum") / 1.0 + 1e-5).apply("rsqrt") * weight + bias).store(dtype)


@_formula
def rms_norm(builder: Builder, dtype: DType) -> None:
    x, weight = _loads(builder, dtype, dtype)
    (x * (x.apply("sqr").apply("sum") / 1.0 + 1e-5).apply("rsqrt") * weight).store(dtype)


@_formula
def add_rms_norm(builder: Builder, dtype: DType) -> None:
    x, y, weight = _loads(builder, dtype, dtype, float32)
    total = (x + y).cast(dtype)
    (total * (total.apply("sqr").apply("sum") / 1.0 + 1e-5).apply("rsqrt") * weight).store(dtype)
    total.store(dtype)


@_formula
def gated(builder: Builder, dtype: DType) -> None:
    gate, up = _loads(builder, dtype, dtype)
    (gate.apply("silu") * up).store(dtype)


@_formula
def at_the_limits(builder: Builder, dtype: DType) -> None:
    """128 steps, 16 buffers, and 8 reductions of which each needs the one before."""
    x, *others = _loads(builder, *[dtype] * 12)
    for turn in range(8):
        x = x - x.apply(("max", "sum", "min")[turn % 3]) * 2.0**-13 + others[turn]
        if turn % 3 == 1:
            x.store(dtype)
    while len(builder.steps) < 127:
        x = x + others[len(builder.steps) % 11]
    x.store(dtype)


@_formula
def many_sources(builder: Builder, dtype: DType, reduces: bool) -> None:
    total = functools.reduce(Term.__add__, _loads(builder, *[dtype] * 15))
    (total.apply("max") if reduces else total).store(dtype)


@_formula
def nearly_norms(builder: Builder, dtype: DType) -> None:
    """Each reduction is one detail away from the sum of squares or of differences that a norm has."""
    x, y = _loads(builder, dtype, float32)
    for terms in (x * y, y * x, x - y - y, (y - x).apply("sqr"), x.apply("max") - y):
        terms.apply("sum").store(float32)
    (x * x).apply("max").store(float32)
    (y - x).apply("min").store(float32)


@_formula
def reused(builder: Builder, dtype: DType) -> None:
    """Two results that share a step, two that only convert a source, and the sum of a sum."""
    x, y = _loads(builder, dtype, bfloat16)
    (product := x * y).store(dtype)
    (product - x).store(dtype)
    x.store(bfloat16)
    y.store(dtype)
    x.apply("sum").apply("sum").store(dtype)


@_formula
def drawn_rows(builder: Builder, dtype: DType, number: int) -> None:
    """Reductions of anything, even of a number or of another reduction, and values that several later steps need."""
    draws = Draws("formula", number)
    values = [*_loads(builder, dtype, bfloat16), builder.scalar(0.25, dtype)]
    for turn in range(9):
        x, y = draws.one_of(*values[-2:]), draws.one_of(*values)
        if turn % 3 == 2:
            values.append(x.apply(draws.one_of("sum", "sum", "max")))
        else:
            x, y = draws.one_of((x, y), (x, y), (y, x))
            values.append(x.apply(draws.one_of("sub", "sub", "add", "mul"), y))
    used = {position for step in builder.steps for position in step.operands}
    for value in values:
        if value.position not in used or draws.one_in(6):
            value.store(dtype)


@_formula
def two_sums(builder: Builder, dtype: DType) -> None:
    x, y = _loads(builder, dtype, dtype)
    (x + y + x).store(dtype)


@_formula
def scalars(builder: Builder, dtype: DType, kind: StepKind) -> None:
    """Four numbers that are stored as they are, and a fifth that is an operand. Each case gives its own."""
    x = builder.load(dtype)
    for _ in range(4):
        builder.scalar(0, dtype).store(dtype)
    x.apply(kind, 0).store(dtype)


# The programs below follow a product, whose result is their first source.


@_formula
def plain(builder: Builder, dtype: DType) -> None:
    builder.load(dtype).store(dtype)


@_formula
def bias(builder: Builder, dtype: DType) -> None:
    x, shift = _loads(builder, dtype, dtype)
    (x + shift).store(dtype)


@_formula
def bias_activation(builder: Builder, dtype: DType, kind: StepKind) -> None:
    x, shift = _loads(builder, dtype, dtype)
    (x + shift).apply(kind).store(dtype)


@_formula
def bias_residual(builder: Builder, dtype: DType) -> None:
    x, shift, residual = _loads(builder, dtype, dtype, dtype)
    (x + shift + residual).store(dtype)


@_formula
def batch_norm_residual_relu(builder: Builder, dtype: DType) -> None:
    x, mean, variance, weight, shift, residual = _loads(builder, dtype, float32, float32, float32, float32, dtype)
    gain = (variance.apply("abs") + 0.1).apply("rsqrt") * weight
    ((x - mean) * gain + shift + residual).apply("relu").store(dtype)


@_formula
def bias_snake(builder: Builder, dtype: DType) -> None:
    """It stores the value before the activation too, in float32."""
    x, shift, alpha = _loads(builder, dtype, dtype, dtype)
    x = x + shift
    (x + (x * alpha).apply("sin").apply("sqr") / (alpha.apply("abs") + 0.5)).store(dtype)
    x.store(float32)


def with_row_length(formula: Formula, length: int) -> tuple[Scalar, ...]:
    """The scalars of a call. In a program with reductions, a 1 stands for the length of a row."""
    return tuple(length if each == 1 and formula.program.has_reductions else each for each in formula.scalars)
