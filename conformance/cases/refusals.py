"""Bad calls. Each is a good call of its op with one thing broken, so no op or argument can be forgotten."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from xnpy.conformance.case import Buffer, Call, Case, Foreign, Within
from xnpy.core.dtypes import bool_, float32, int64, uint8

_SIZES = (
    "count",
    "rows",
    "cols",
    "outer",
    "dim",
    "inner",
    "id_count",
    "batch",
    "queries",
    "keys",
    "m",
    "n",
    "k",
    "width",
)


def _buffers(case: Call) -> dict[int, Buffer]:
    return {index: each for index, each in enumerate(case.arguments) if isinstance(each, Buffer)}


def _is_plain(case: Call) -> bool:
    """Small, but with enough elements in every buffer to get wrong, and with dtypes that every backend has."""
    counts = [buffer.count for buffer in _buffers(case).values()]
    sized = all(case.options.get(name, 1) for name in _SIZES) and case.options.get("count", 2) > 1
    whole = not any(isinstance(each, Within) for each in case.arguments)
    required = case.dtype is float32 and case.dtypes <= {bool_, uint8, int64, float32}
    return required and sized and whole and not case.raises and min(counts) > 1 and 30 < max(counts) < 5000


def _broken(case: Call) -> Iterator[Call]:
    def variant(name: str, raises: type[Exception], changed: dict[int, Any], **options: Any) -> Call:
        arguments = tuple(changed.get(index, each) for index, each in enumerate(case.arguments))
        return Call(
            f"{case.op}/{case.dtype}/refuses-{name}",
            case.op,
            case.dtype,
            arguments,
            {**case.options, **options},
            raises=raises,
        )

    buffers = _buffers(case)
    dst = buffers[0]
    yield variant("read-only-dst", ValueError, {0: dataclasses.replace(dst, readonly=True)})
    for index, buffer in buffers.items():
        yield variant(f"short-argument-{index}", ValueError, {index: dataclasses.replace(buffer, count=1, data=None)})
        yield variant(f"foreign-argument-{index}", ValueError, {index: Foreign(buffer.dtype, buffer.count)})
        if case.op not in ("fill", "to_dtype") and not (index and "arg" in case.op):
            wrong = dataclasses.replace(buffer, dtype=uint8 if buffer.dtype.is_float else float32, data=None)
            yield variant(f"dtype-of-argument-{index}", TypeError, {index: wrong})
        if index and buffer.dtype is dst.dtype:
            roomy = dataclasses.replace(dst, count=dst.count + buffer.count + 1)
            yield variant(f"overlap-with-argument-{index}", ValueError, {0: roomy, index: Within(0, 1)})
    for name in _SIZES:
        if name in case.options:
            yield variant(f"negative-{name}", ValueError, {}, **{name: -1})
            yield variant(f"huge-{name}", ValueError, {}, **{name: 2**62})
            yield variant(f"float-{name}", TypeError, {}, **{name: float(case.options[name])})
    for name in ("kind", "format"):
        if name in case.options:
            yield variant(f"unknown-{name}", ValueError, {}, **{name: "unknown"})


def _spans_all(case: Call) -> bool:
    """Whether the op uses its buffers from their start, so that a view one element in must overlap."""
    return (
        not case.options.get("dst_offset", 0)
        or case.options["dst_offset"] < case.options["rows"] * case.options["cols"] - 1
    )


def cases(good: Sequence[Case]) -> Iterator[Case]:
    chosen: dict[str, Call] = {}
    for case in good:
        if isinstance(case, Call) and _is_plain(case) and _spans_all(case):
            earlier = chosen.get(case.op)
            if earlier is None or len(_buffers(case)) > len(_buffers(earlier)):
                chosen[case.op] = case
    for case in chosen.values():
        yield from _broken(case)
