"""Half activations with float32 parameters. Each case is one of its op's own, with those operands widened."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Final

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Literal
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.choices import stable_hash
from xnpy.core.dtypes import bfloat16, float16, float32, float64
from xnpy.core.scalars import largest

_PARAMETERS: Final = {
    "rms_norm": (2,), "layer_norm": (2, 3), "add_rms_norm": (4,), "rope": (2, 3), "rope_i": (2, 3),
    "rope_and_cache": (6, 7), "attention": (4,),
}  # fmt: skip
"""The positions of each op's parameters among its arguments."""


def _changed(case: Call, suffix: str, positions: Sequence[int], **fields: Any) -> Call:
    arguments = [
        dataclasses.replace(each, **fields) if index in positions and isinstance(each, Buffer) else each
        for index, each in enumerate(case.arguments)
    ]
    return dataclasses.replace(case, id=f"{case.id},{suffix}", arguments=tuple(arguments))


def _widened(case: Call) -> Call:
    return _changed(case, "float32-parameters", _PARAMETERS[case.op], dtype=float32)


def _has_half_parameters(case: Call) -> bool:
    first = case.arguments[_PARAMETERS[case.op][0]]
    return case.dtype.is_half and isinstance(first, Buffer) and first.dtype is case.dtype


def _is_worth_repeating(case: Call) -> bool:
    """A norm has every shape in both half types, so repeat it in only one of them, and skip the largest."""
    if case.op not in ("rms_norm", "layer_norm"):
        return True
    is_its_turn = (case.dtype is float16) == stable_hash(case.label) % 2
    return is_its_turn and case.options["rows"] * case.options["cols"] < 1 << 20


def _masks_beyond_a_half_type() -> Iterator[Call]:
    for dtype in (float16, bfloat16):
        for queries, dim in ((1, 64), (70, 64), (3, 6), (20, 6)):
            case = _widened(attend(dtype, (2, 4, 2, queries, 150, dim, dim), mask="additive"))
            yield _changed(case, "mask-near-minus-70000", [4], data=data.normal(2.0, -70_000.0))
            # The scores vanish beside such a mask, which hides no key if it covers them all.
            lowest = _changed(case, "lowest-mask", [4], data=data.values(-largest(float32)))
            halves = _changed(lowest, "equal-values", [3], data=data.values(0.5))
            yield dataclasses.replace(halves, literal=Literal([0.5] * case.options["plan"].dst.size))


def _refusals(case: Call) -> Iterator[Call]:
    first, *second = _PARAMETERS[case.op]
    wrong = {"float64-parameters": _changed(case, "", (first, *second), dtype=float64)}
    if second:
        wrong["parameters-of-two-dtypes"] = _changed(case, "", second, dtype=float32)
    for name, call in wrong.items():
        yield dataclasses.replace(call, id=f"{case.op}/{case.dtype}/refuses-{name}", raises=TypeError)


def cases(ordinary: Sequence[Case]) -> Iterator[Case]:
    halves = [
        case for case in ordinary if isinstance(case, Call) and case.op in _PARAMETERS and _has_half_parameters(case)
    ]
    yield from map(_widened, filter(_is_worth_repeating, halves))
    yield from _masks_beyond_a_half_type()
    for case in {case.op: case for case in reversed(halves) if case.dtype is float16}.values():
        yield from _refusals(case)
