"""Counts and offsets past 2**31 and 2**32. They need up to 13 GB on the device, so they run only on request."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from xnpy.conformance.case import Case, require, scenario
from xnpy.conformance.cases import formulas
from xnpy.conformance.data import Random
from xnpy.conformance.operands import bits
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType, bool_, float16, int64, uint8
from xnpy.core.layout import Layout
from xnpy.core.plans import Conv, Gemm, Rope
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

_PAST_32_BITS = 2**32 + 4
_ROWS, _COLS = 32769, 65536
"""A table whose last row starts at 2**31."""


def _read(backend: Backend[Any], storage: Any, offset: int, count: int) -> Array:
    return backend.to_numpy(backend.slice(storage, offset=offset, count=count))


def _require_all(backend: Backend[Any], storage: Any, value: float, start: int = 0, stop: int | None = None) -> None:
    stop = storage.length if stop is None else stop
    for offset in range(start, stop, 1 << 27):
        piece = _read(backend, storage, offset, min(1 << 27, stop - offset))
        wrong = bits(piece) != bits(np.array(value, piece.dtype))
        require(not wrong.any(), f"element {offset + int(wrong.argmax())} is {piece[wrong.argmax()]}, not {value}")


def _table(backend: Backend[Any], dtype: DType) -> Any:
    """Zeros, with a last row of 9."""
    table = backend.cst(dtype, value=0, count=_ROWS * _COLS)
    backend.fill(backend.slice(table, offset=2**31, count=_COLS), value=9, count=_COLS)
    return table


def _large_count(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Fill 2**32 + 4 elements with 1 and add 1: 2 everywhere."""
    x = backend.cst(dtype, value=1, count=_PAST_32_BITS)
    backend.scale_add(x, x, scale=1, add=1, count=_PAST_32_BITS)
    _require_all(backend, x, 2)


def _large_sum(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Double 2**32 + 4 ones and sum them."""
    x, total = backend.cst(dtype, value=1, count=_PAST_32_BITS), backend.alloc_uninit(int64, count=1)
    backend.bin_assign(x, x, kind="add", count=_PAST_32_BITS)
    backend.reduce_sum(total, x, outer=1, dim=_PAST_32_BITS, inner=1)
    _require_all(backend, total, 2 * _PAST_32_BITS)


def _large_position(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The largest of 2**32 + 4 elements is the last but one."""
    x, found = backend.cst(dtype, value=1, count=_PAST_32_BITS), backend.alloc_uninit(int64, count=1)
    backend.fill(backend.slice(x, offset=_PAST_32_BITS - 2, count=1), value=7, count=1)
    backend.reduce_argmax(found, x, outer=1, dim=_PAST_32_BITS, inner=1)
    _require_all(backend, found, _PAST_32_BITS - 2)


def _large_offset(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Rows 32768 and 0 of a (32769, 65536) table: a row of 9 and a row of 0."""
    rows, ids = backend.alloc_uninit(dtype, count=2 * _COLS), backend.from_numpy(np.array([32768, 0], np.int64))
    backend.index_select(rows, _table(backend, dtype), ids, outer=1, dim=_ROWS, inner=_COLS, id_count=2)
    _require_all(backend, rows, 9, 0, _COLS)
    _require_all(backend, rows, 0, _COLS)


def _large_target(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Scatter to an id past 2**32."""
    x, ids = backend.cst(dtype, value=0, count=_PAST_32_BITS), backend.from_numpy(np.array([2**32 + 1], np.int64))
    backend.scatter_set(x, backend.cst(dtype, value=5, count=1), ids, outer=1, dim=_PAST_32_BITS, inner=1, id_count=1)
    require(_read(backend, x, 2**32, 4).tolist() == [0, 5, 0, 0] and not _read(backend, x, 0, 4).any(), "wrong place")


def _large_strides(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Copy a column of a (32769, 65536) table upside down, then compare the whole table with a broadcast 9."""
    table, column = _table(backend, dtype), backend.alloc_uninit(dtype, count=_ROWS)
    backend.copy_strided(column, table, dst_layout=Layout((_ROWS,)), src_layout=Layout((_ROWS,), (-_COLS,), 2**31 + 5))
    require(backend.to_numpy(column).tolist() == [9] + [0] * (_ROWS - 1), "wrong column")
    whole, equal = Layout((_ROWS, _COLS)), backend.alloc_uninit(bool_, count=_ROWS * _COLS)
    nines, row = backend.cst(dtype, value=9, count=_COLS), Layout((_ROWS, _COLS), (0, 1))
    backend.compare(equal, table, nines, kind="eq", dst_layout=whole, lhs_layout=whole, rhs_layout=row)
    _require_all(backend, equal, False, 0, 2**31)
    _require_all(backend, equal, True, 2**31)


def _large_cast(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Cast more than 2**31 elements."""
    result = backend.cst(dtype, value=1, count=_ROWS * _COLS)
    backend.to_dtype(result, _table(backend, uint8), count=_ROWS * _COLS)
    _require_all(backend, result, 0, 0, 2**31)
    _require_all(backend, result, 9, 2**31)


def _large_rows(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """softmax in place on more than 2**31 elements, in constant rows of 1024."""
    table = _table(backend, dtype)
    backend.softmax(table, table, rows=_ROWS * _COLS // 1024, cols=1024)
    _require_all(backend, table, 1 / 1024)


def _large_rotation(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """rope in place on more than 2**31 elements, with cos 2 and sin 0."""
    table = _table(backend, dtype)
    cos = backend.cst(dtype, value=2, count=_COLS)
    sin = backend.cst(dtype, value=0, count=_COLS)
    backend.rope(table, table, cos, sin, plan=Rope((1, _ROWS, 512, 128), table_rows=512))
    _require_all(backend, table, 0, 0, 2**31)
    _require_all(backend, table, 18, 2**31)


def _large_matrix(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The first 64 columns of a (32769, 65536) table times ones."""
    plan = Gemm(Layout((1, _ROWS, 64), (0, _COLS, 1)), Layout((1, 64, 1)))
    result = backend.alloc_uninit(dtype, count=_ROWS)
    backend.gemm(result, _table(backend, dtype), backend.cst(dtype, value=1, count=64), plan=plan)
    require(backend.to_numpy(result).tolist() == [0] * (_ROWS - 1) + [576], "wrong products")


def _large_batch(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Convolve the first and last row of a (32769, 65536) table, as two batch entries."""
    plan = Conv(Layout((2, 2, 64), (2**31, 64, 1)), Layout((1, 2, 1)))
    result = backend.alloc_uninit(dtype, count=128)
    backend.conv1d(result, _table(backend, dtype), backend.cst(dtype, value=1, count=2), plan=plan)
    require(backend.to_numpy(result).tolist() == [0] * 64 + [18] * 64, "wrong sums")


def _large_elements(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Add a row of ones to a (32769, 65536) table in place, upside down."""
    table, ones = _table(backend, dtype), backend.cst(dtype, value=1, count=_COLS)
    flipped = Layout((_ROWS, _COLS), (-_COLS, 1), 2**31)
    plan = ProgramPlan(formulas.bias(dtype).program, flipped.shape, (flipped, flipped, Layout((_COLS,))))
    backend.run_program(table, table, ones, plan=plan)
    _require_all(backend, table, 1, 0, 2**31)
    _require_all(backend, table, 10, 2**31)


def _large_reductions(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """The sum, largest and least of each row of 1024 in more than 2**31 elements, and then of all as one row."""
    table, program = _table(backend, dtype), formulas.statistics(dtype).program
    for rows, last in ((_ROWS * _COLS // 1024, [9216, 9, 9]), (1, [math.inf, 9, 0])):
        results, whole = [backend.alloc_uninit(dtype, count=rows) for _ in last], Layout((rows, table.length // rows))
        plan = ProgramPlan(program, whole.shape, (*[Layout((rows, 1))] * 3, whole), row_axes=1)
        backend.run_program(*results, table, plan=plan)
        for result, value in zip(results, last, strict=True):
            _require_all(backend, result, 0, 0, max(rows - 64, 0))
            _require_all(backend, result, value, max(rows - 64, 0))


def _large_residual(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Add a product of ones and a bias of 1 to the first 64 columns of a (32769, 65536) table, in place."""
    table, ones = _table(backend, dtype), backend.cst(dtype, value=1, count=_ROWS * 8)
    product, columns = Gemm(Layout((1, _ROWS, 8)), Layout((1, 8, 64))), Layout((1, _ROWS, 64), (0, _COLS, 1))
    layouts = columns, product.dst, Layout((64,)), columns
    after = ProgramPlan(formulas.bias_residual(dtype).program, columns.shape, layouts)
    backend.fused_product(table, ones, ones, ones, table, plan=FusedProduct(product, after))
    for start, old in ((0, 0), (2**31 - _COLS, 0), (2**31, 9)):
        require(_read(backend, table, start, 65).tolist() == [old + 9] * 64 + [old], f"wrong sums from {start} on")


def _large_images(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """Convolve the first and last row of a (32769, 65536) table, as two images with the channels last, and add 1."""
    product = Conv(Layout((2, 8, 4, 16), (2**31, 1, 128, 8)), Layout((8, 8, 1, 1)))
    after = ProgramPlan(formulas.bias(dtype).program, product.dst.shape, (product.dst, product.dst, Layout((8, 1, 1))))
    result, ones = backend.alloc_uninit(dtype, count=1024), backend.cst(dtype, value=1, count=64)
    backend.fused_product(result, _table(backend, dtype), ones, ones, plan=FusedProduct(product, after))
    require(backend.to_numpy(result).tolist() == [1] * 512 + [73] * 512, "wrong sums")


def cases() -> Iterator[Case]:
    for op, dtype, run in (
        ("scale_add", uint8, _large_count), ("reduce_sum", uint8, _large_sum),
        ("reduce_argmax", uint8, _large_position),
        ("index_select", uint8, _large_offset), ("scatter_set", uint8, _large_target),
        ("copy_strided", uint8, _large_strides),
        ("to_dtype", float16, _large_cast), ("softmax", float16, _large_rows), ("rope", float16, _large_rotation),
        ("gemm", float16, _large_matrix), ("conv1d", float16, _large_batch),
        ("run_program", float16, _large_elements), ("run_program", float16, _large_reductions),
        ("fused_product", float16, _large_residual), ("fused_product", float16, _large_images),
    ):  # fmt: skip
        yield scenario(op, dtype, run, large=True)
