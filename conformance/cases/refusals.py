"""Bad calls. Each is a good call of its op with one thing broken, so no op or argument can be forgotten."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xnpy.conformance.case import Buffer, Call, Case, Foreign, Scenario, Within, call, require, require_error
from xnpy.conformance.cases.choices import main_dtype
from xnpy.conformance.data import Random
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, bool_, float32, int64, uint8
from xnpy.core.layout import Layout

_SIZES = (
    "count", "rows", "cols", "outer", "dim", "inner", "id_count", "batch", "queries", "keys", "m", "n", "k", "width",
    "found",
)  # fmt: skip


def _buffers(case: Call) -> dict[int, Buffer]:
    return {index: each for index, each in enumerate(case.arguments) if isinstance(each, Buffer)}


def _is_plain(case: Call) -> bool:
    """Small, but with enough elements in every buffer to get wrong, and with dtypes that every backend has."""
    counts = [buffer.count for buffer in _buffers(case).values()]
    sized = all(case.options.get(name, 1) for name in _SIZES) and case.options.get("count", 2) > 1
    whole = not any(isinstance(each, Within) for each in case.arguments)
    required = case.dtype is main_dtype(case.op) and case.dtypes <= {bool_, uint8, int64, float32}
    return required and sized and whole and not case.raises and min(counts) > 1 and 30 < max(counts) < 5000


def _broken(case: Call) -> Iterator[Call]:
    def variant(name: str, raises: type[Exception], changed: dict[int, Any], **options: Any) -> Call:
        arguments = tuple(changed.get(index, each) for index, each in enumerate(case.arguments))
        return call(case.op, case.dtype, f"refuses-{name}", *arguments, **{**case.options, **options}, raises=raises)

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
    if "plan" in case.options:
        yield variant("missing-plan", TypeError, {}, plan=None)
    if "lo" in case.options:
        yield variant("empty-range", ValueError, {}, up=case.options["lo"])
    if "seed" in case.options:
        yield variant("negative-seed", ValueError, {}, seed=-1)
    if layout := case.options.get("dst_layout"):
        yield variant("dst-that-overlaps-itself", ValueError, {}, dst_layout=Layout(()).broadcast_to(layout.shape))


def _storage_refusal(op: str, name: str, raises: type[Exception], bad: Callable[[Backend[Any], Any], object]) -> Case:
    def run(backend: Backend[Any], dtype: DType, random: Random) -> None:
        """A bad call on a storage of eight ones is refused and changes nothing."""
        ones = backend.cst(dtype, value=1, count=8)
        with require_error(raises, f"{op} with {name}"):
            bad(backend, ones)
        require(backend.to_numpy(ones).tolist() == [1] * 8, "the refused call wrote")

    return Scenario(f"{op}/{float32}/refuses-{name}", op, float32, run)


_STORAGE: tuple[tuple[str, str, type[Exception], Callable[[Any, Any], object]], ...] = (
    ("alloc_uninit", "negative-count", ValueError, lambda backend, _: backend.alloc_uninit(float32, count=-1)),
    ("cst", "negative-count", ValueError, lambda backend, _: backend.cst(float32, value=0, count=-1)),
    ("slice", "negative-offset", ValueError, lambda backend, x: backend.slice(x, offset=-1, count=1)),
    ("slice", "count-past-the-end", ValueError, lambda backend, x: backend.slice(x, offset=4, count=5)),
    ("upload", "long-array", ValueError, lambda backend, x: backend.upload(x, np.zeros(9, np.float32))),
    ("upload", "other-dtype", TypeError, lambda backend, x: backend.upload(x, np.zeros(8, np.int64))),
    ("from_numpy", "complex-array", TypeError, lambda backend, _: backend.from_numpy(np.zeros(8, np.complex64))),
    ("to_numpy", "host-array", TypeError, lambda backend, _: backend.to_numpy(np.zeros(8))),
    ("storage_len", "host-array", TypeError, lambda backend, _: backend.storage_len(np.zeros(8))),
    ("storage_is_empty", "host-array", TypeError, lambda backend, _: backend.storage_is_empty(np.zeros(8))),
)


def _spans_all(case: Call) -> bool:
    """Whether the op uses its buffers from their start, so that a view one element in must overlap."""
    return (
        not case.options.get("dst_offset", 0)
        or case.options["dst_offset"] < case.options["rows"] * case.options["cols"] - 1
    )


def cases(good: Sequence[Case]) -> Iterator[Case]:
    """Breaks each op's first plain call with the most buffers. Add new cases after that call, or these change."""
    chosen: dict[str, Call] = {}
    for case in good:
        if isinstance(case, Call) and _is_plain(case) and _spans_all(case):
            earlier = chosen.get(case.op)
            if earlier is None or len(_buffers(case)) > len(_buffers(earlier)):
                chosen[case.op] = case
    for case in chosen.values():
        yield from _broken(case)
    for refusal in _STORAGE:
        yield _storage_refusal(*refusal)
