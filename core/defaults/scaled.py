"""A scaled product, as plain ones with a few of the weight's rows at a time, widened and scaled."""

import numpy as np

from xnpy.core.defaults.view import View, pieces
from xnpy.core.plans import ScaledGemm
from xnpy.core.storage import AnyBackend, Storage


def _scale_columns(panel: View, scales: View, block_cols: int) -> None:
    """`scales` has a row for each of the panel's, and a column for each block of its columns."""
    rows, (whole, rest) = panel.shape[0], divmod(panel.shape[1], block_cols)
    for first, count, width in ((0, whole, block_cols), (whole, int(rest > 0), rest)):
        if count:
            blocks = panel.narrow(1, first * block_cols, count * width).reshape(rows, count, width)
            blocks.binary("mul", scales.narrow(1, first, count).reshape(rows, count, 1), into=blocks)


def scaled_gemm(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, scale: Storage | None, plan: ScaledGemm
) -> None:
    m, n, k = plan.m, plan.n, plan.k
    x, result = View.dense(backend, src, 1, m, k).widened(), View.dense(backend, dst, 1, m, n)
    scales = None if scale is None else View(backend, scale, plan.scales).astype(x.dtype)
    for start, rows in pieces(n, k):
        panel = View.dense(backend, weight, n, k).narrow(0, start, rows).copy(x.dtype)
        if scales is not None:
            block_of_row = View.of(backend, np.arange(start, start + rows, dtype=np.int64) // plan.block_rows)
            _scale_columns(panel, scales.take(0, block_of_row), plan.block_cols)
        result.narrow(2, start, rows).assign(x @ panel.reshape(1, rows, k).permute(0, 2, 1))
