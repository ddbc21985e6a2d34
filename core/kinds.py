"""The names that select a variant of an op."""

from typing import Final, Literal, TypeAlias, get_args

# fmt: off
UnaryKind: TypeAlias = Literal[
    "cos", "sin", "sqr", "sqrt", "rsqrt", "abs", "neg", "recip", "sign", "exp", "log", "erf", "tanh", "sigmoid",
    "relu", "silu", "gelu_erf", "gelu_tanh", "floor", "ceil", "round", "elu", "pow",
]
Option: TypeAlias = Literal[
    "ceil_mode", "excluded_padding", "far_flung", "float32_parameters", "merged_heads", "packed", "paged",
    "partial_rotation",
]
"""A feature of a call that reaches only an override which `accepts` it."""
# fmt: on
BinaryKind: TypeAlias = Literal["add", "sub", "mul", "div", "maximum", "minimum"]
CompareKind: TypeAlias = Literal["eq", "ne", "lt", "le", "gt", "ge"]
ReduceKind: TypeAlias = Literal["sum", "max", "min"]
ArgReduceKind: TypeAlias = Literal["max", "min"]
GateKind: TypeAlias = Literal["silu", "gelu_erf", "gelu_tanh", "relu", "sigmoid"]
FloatStepKind: TypeAlias = Literal["atan2", "copysign", "fmod"]
BitStepKind: TypeAlias = Literal["bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right"]
StepOnlyKind: TypeAlias = FloatStepKind | BitStepKind | Literal["power"]
"""The binary functions that no op has. Only a program holds them."""

UNARY_KINDS: Final[tuple[UnaryKind, ...]] = get_args(UnaryKind)
BINARY_KINDS: Final[tuple[BinaryKind, ...]] = get_args(BinaryKind)
COMPARE_KINDS: Final[tuple[CompareKind, ...]] = get_args(CompareKind)
REDUCE_KINDS: Final[tuple[ReduceKind, ...]] = get_args(ReduceKind)
ARG_REDUCE_KINDS: Final[tuple[ArgReduceKind, ...]] = get_args(ArgReduceKind)
GATE_KINDS: Final[tuple[GateKind, ...]] = get_args(GateKind)
BIT_STEP_KINDS: Final[tuple[BitStepKind, ...]] = get_args(BitStepKind)
STEP_ONLY_KINDS: Final[tuple[StepOnlyKind, ...]] = (*get_args(FloatStepKind), *BIT_STEP_KINDS, "power")

PRIMITIVE_UNARY_KINDS: Final[frozenset[UnaryKind]] = frozenset(
    {"cos", "sin", "sqrt", "exp", "log", "erf", "tanh", "floor", "pow"}
)
"""The unary kinds that have no default. The others are composed from these."""

INTEGER_UNARY_KINDS: Final[tuple[UnaryKind, ...]] = ("abs", "neg", "sign", "sqr")
BOOL_BINARY_KINDS: Final[tuple[BinaryKind, ...]] = ("maximum", "minimum")

MIRRORED: Final[dict[CompareKind, CompareKind]] = {"gt": "lt", "ge": "le"}
"""The comparisons that need no kernel, and the one that gives the same answer once the operands are swapped."""
