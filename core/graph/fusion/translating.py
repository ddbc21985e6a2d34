"""The formula of each op that has one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from xnpy.core.dtypes import FLOATS, DType, Scalar, float32
from xnpy.core.footprints import Footprint, footprint_of
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Draft, Formula, Step
from xnpy.core.kinds import REDUCE_KINDS
from xnpy.core.layout import Shape, dense
from xnpy.core.plans import Pool
from xnpy.core.programs import formulas
from xnpy.core.programs.builder import Builder, Term
from xnpy.core.programs.plans import ProgramPlan
from xnpy.core.programs.program import WITH_PARAMETER
from xnpy.core.programs.program import Step as ProgramStep
from xnpy.core.scalars import nearest


class Operand(NamedTuple):
    slot: int
    dtype: DType
    footprint: Footprint

    def viewed(self, shape: Shape, strides: Shape | None = None) -> "Operand":
        """Other elements from the same first one on, by default dense."""
        strides = dense(shape).strides if strides is None else strides
        return self._replace(footprint=Footprint(shape, strides, self.footprint.offset))


def _as_stored(draft: Draft, value: int, step: Step, dtype: DType) -> int:
    """The position of a value as it is once stored in `dtype`, so that a later load can use it in place of memory."""
    is_exact = step.kind == "scalar" and dtype.is_float and step.dtype is dtype.compute
    is_exact = is_exact and repr(nearest(float(step.number), dtype)) == step.number
    if is_exact or dtype is step.dtype or dtype is step.dtype.compute:
        return value
    is_result = dtype.is_half and step.dtype is float32 and step.kind not in ("load", "scalar", "cast")
    return draft.add(Step("narrow" if is_result else "cast", dtype, (value,)))


def _formula(
    steps: Sequence[ProgramStep], scalars: Sequence[Scalar], accesses: Sequence[Operand], rows: Sequence[int]
) -> Formula | None:
    """`accesses` has an operand for each load and store, in the order of the steps."""
    draft, numbers, operands = Draft(), iter(scalars), iter(accesses)
    made: list[Step] = []
    positions: list[int] = []
    for kind, dtype, inputs in steps:
        step = Step(kind, dtype, inputs).reading(positions)
        if kind == "scalar":
            step = Step(kind, dtype, number=repr((float if dtype.is_float else int)(next(numbers))))
        elif kind in ("load", "store"):
            slot, _, footprint = next(operands)
            stored = tuple([_as_stored(draft, positions[i], made[i], dtype) for i in inputs])
            step = Step(kind, dtype, stored, slot, footprint)
        made.append(step)
        positions.append(-1 if kind == "store" else draft.add(step))
    draft.stores += [step for step in made if step.kind == "store"]
    # A row of one element has no axis that could mark it.
    return None if rows and all(accesses[0].footprint.shape[axis] == 1 for axis in rows) else draft.finish(rows)


class Writer:
    """A `Builder` that loads and stores operands."""

    def __init__(self) -> None:
        self._builder = Builder()
        self._accesses: list[Operand] = []

    def load(self, operand: Operand) -> Term:
        self._accesses.append(operand)
        return self._builder.load(operand.dtype)

    def numbers(self, like: Term, first: Scalar, second: Scalar) -> tuple[Term, Term]:
        return self._builder.scalar(first, like.dtype), self._builder.scalar(second, like.dtype)

    def store(self, operand: Operand, value: Term | Scalar) -> None:
        self._accesses.append(operand)
        (value if isinstance(value, Term) else self._builder.scalar(value, operand.dtype)).store(operand.dtype)

    def finish(self, dst: Operand, value: Term | Scalar, rows: Sequence[int] = ()) -> Formula | None:
        self.store(dst, value)
        return _formula(self._builder.steps, self._builder.scalars, self._accesses, rows)


def _fill(f: Writer, dst: Operand, *, value: Scalar, **_: object) -> Formula | None:
    return f.finish(dst, value)


def _copy(f: Writer, dst: Operand, src: Operand, **_: object) -> Formula | None:
    return f.finish(dst, f.load(src))


def _unary(f: Writer, *operands: Operand, kind: Any, parameter: float, **_: object) -> Formula | None:
    dst, x = operands[0], f.load(operands[-1])
    if kind == "pow" and parameter in (2, 3):
        return f.finish(dst, x * x if parameter == 2 else x * x * x)
    return f.finish(dst, x.apply(kind, parameter) if kind in WITH_PARAMETER else x.apply(kind))


def _binary(f: Writer, *operands: Operand, kind: Any, **_: object) -> Formula | None:
    return f.finish(operands[0], f.load(operands[-2]).apply(kind, f.load(operands[-1])))


def _scale_add(f: Writer, dst: Operand, src: Operand, *, scale: float, add: float, **_: object) -> Formula | None:
    x = f.load(src) if scale == 1 else f.load(src) * scale
    # Adding 0.0 would turn -0.0 into 0.0.
    return f.finish(dst, x if repr(add) in ("-0.0", "0") else x + add)


def _where(f: Writer, dst: Operand, *sources: Operand, **_: object) -> Formula | None:
    condition, on_true, on_false = map(f.load, sources)
    return f.finish(dst, on_true.keep(condition, on_false))


def _gated(f: Writer, dst: Operand, gate: Operand, up: Operand, *, kind: Any, **_: object) -> Formula | None:
    return f.finish(dst, formulas.gated_activation(f.load(gate), f.load(up), kind))


def _upsample(f: Writer, dst: Operand, src: Operand, **_: object) -> Formula | None:
    """Upsampling by whole factors is a copy that broadcasts. Any other has no formula."""
    shape: list[int] = []
    strides: list[int] = []
    for new, old, stride in zip(dst.footprint.shape, src.footprint.shape, src.footprint.strides, strict=True):
        if new % old:
            return None
        shape += old, new // old
        strides += stride, 0
    return _copy(f, dst.viewed(tuple(shape)), src.viewed(tuple(shape), tuple(strides)))


def _reduce(f: Writer, dst: Operand, src: Operand, *, kind: Any, **_: object) -> Formula | None:
    if src.dtype not in FLOATS:
        return None
    x, (dim, inner) = f.load(src), src.footprint.shape[1:]
    total = x.apply("sum") / dim if kind == "mean" else x.apply(kind)
    return f.finish(dst.viewed(src.footprint.shape, (inner, 0, 1)), total, rows=[1])


def _global_pool(f: Writer, dst: Operand, src: Operand, *, kind: str, plan: Pool) -> Formula | None:
    planes = src.viewed((plan.dst.size, plan.src.size // plan.dst.size, 1))
    return _reduce(f, dst, planes, kind=kind) if plan.is_global else None


def _per_column(f: Writer, vector: Operand, like: Operand) -> Term:
    return f.load(vector.viewed(like.footprint.shape, (0, 1)))


def _softmax(f: Writer, dst: Operand, src: Operand, **_: object) -> Formula | None:
    return f.finish(dst, formulas.softmax(f.load(src)), rows=[1])


def _rms_norm(f: Writer, *operands: Operand, cols: int, eps: float, **_: object) -> Formula | None:
    dst, src, weight = operands
    x, gain = f.load(src), _per_column(f, weight, dst)
    return f.finish(dst, formulas.rms_norm(x, gain, *f.numbers(x, cols, eps)), rows=[1])


def _add_rms_norm(f: Writer, *operands: Operand, cols: int, eps: float, **_: object) -> Formula | None:
    dst, total, lhs, rhs, weight = operands
    x, gain = (f.load(lhs) + f.load(rhs)).cast(total.dtype), _per_column(f, weight, dst)
    f.store(total, x)
    return f.finish(dst, formulas.rms_norm(x, gain, *f.numbers(x, cols, eps)), rows=[1])


def _layer_norm(f: Writer, *operands: Operand, cols: int, eps: float, remove_mean: bool, **_: object) -> Formula | None:
    dst, src, *vectors = operands
    if not remove_mean:
        return None
    x, gain, shift = f.load(src), *(_per_column(f, vector, dst) for vector in vectors)
    return f.finish(dst, formulas.standardised(x, cols, eps) * gain + shift, rows=[1])


def _program(_: Writer, *operands: Operand, plan: ProgramPlan) -> Formula | None:
    steps, rank = plan.program.steps, len(plan.shape)
    destinations, sources = iter(operands[: plan.writes]), iter(operands[plan.writes :])
    rows, accesses, is_uniform = range(rank - plan.row_axes, rank), [], list[bool]()
    for kind, _dtype, inputs in steps:
        is_uniform.append(kind in REDUCE_KINDS or all(is_uniform[i] for i in inputs))
        if kind == "load":
            accesses.append(source := next(sources))
            is_uniform[-1] = not any(source.footprint.strides[axis] for axis in rows)
        elif kind == "store":
            accesses.append(dst := next(destinations))
            if dst.footprint.shape != plan.shape:
                # Such a destination gets each row's first value, which a formula cannot say.
                if not is_uniform[-1]:
                    return None
                accesses[-1] = dst.viewed(plan.shape, (*dst.footprint.strides[: rows[0]], *[0] * len(rows)))
    return _formula(steps, plan.scalars, accesses, rows)


def _product(f: Writer, dst: Operand, result: Operand, bias: Operand | None = None) -> Formula | None:
    """What is left of a product or a convolution once it has its sums, which are `result`."""
    shape = result.footprint.shape
    if bias:
        return f.finish(dst, f.load(result) + f.load(bias.viewed(shape, (0, 1, *[0] * (len(shape) - 2)))))
    # A backend need not round the sums, so their rounding is a "narrow" step, which fusion may leave out.
    draft = Draft()
    value = draft.add(Step("load", result.dtype, (), result.slot, result.footprint))
    value = draft.add(Step("narrow", dst.dtype, (value,))) if dst.dtype.is_half else value
    draft.stores.append(Step("store", dst.dtype, (value,), dst.slot, dst.footprint))
    return draft.finish(())


Translator: TypeAlias = Callable[..., Formula | None]

END_OF_PRODUCT: Final = "end of a product"
"""Stands in for an op's name, for what a product does after its sums."""

TRANSLATORS: Final[Mapping[str, Translator]] = {
    "fill": _fill,
    **dict.fromkeys(("copy", "copy_strided", "copy2d", "to_dtype"), _copy),
    **dict.fromkeys(("unary", "inplace_unary"), _unary),
    **dict.fromkeys(("binary", "bin_assign", "broadcast_binary", "compare"), _binary),
    "scale_add": _scale_add,
    "where": _where,
    "gated_activation": _gated,
    **dict.fromkeys(("upsample_nearest1d", "upsample_nearest2d"), _upsample),
    "reduce": _reduce,
    **{f"reduce_{kind}": functools.partial(_reduce, kind=kind) for kind in (*REDUCE_KINDS, "mean")},
    "avg_pool2d": functools.partial(_global_pool, kind="mean"),
    "max_pool2d": functools.partial(_global_pool, kind="max"),
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": _layer_norm,
    "run_program": _program,
    END_OF_PRODUCT: _product,
}


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _translated(op: str, operands: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...], _: object) -> Formula | None:
    given = [Operand(slot, dtype, footprint_of(layout, offset)) for slot, dtype, layout, offset in operands]
    return TRANSLATORS[op](Writer(), *given, **dict(keywords))


def formula_of(op: str, operands: tuple[Any, ...], keywords: Mapping[str, Any]) -> Formula | None:
    """The formula of a call, if it has one. Each operand is a slot, a dtype, a layout and an offset."""
    # Python finds 0.0 equal to -0.0, so the cache has to see them as text.
    numbers = tuple([repr(value) for value in keywords.values() if type(value) is float])
    return _translated(op, operands, tuple(keywords.items()), numbers)
