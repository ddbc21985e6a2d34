"""Products with chosen experts: the ids are read back, and each expert gets one product of its own."""

import itertools

import numpy as np

from xnpy.core.defaults.through_host import fetch, warn_once
from xnpy.core.defaults.view import View
from xnpy.core.host import require_within
from xnpy.core.plans import ExpertGemm, Gemm
from xnpy.core.storage import AnyBackend, Storage


def expert_gemm(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, ids: Storage, plan: ExpertGemm
) -> None:
    warn_once(backend, "expert_gemm")
    pairs, n, k = plan.ids.size, plan.n, plan.k
    chosen = require_within("expert_gemm", "ids", fetch(backend, ids, pairs), 0, plan.experts - 1)
    order = np.argsort(chosen, kind="stable")
    rows = View.dense(backend, src, 1, plan.src.size // k, k).take(1, View.of(backend, order // plan.pairs_per_row))
    results = rows.new((1, pairs, n))
    experts, starts = (each.tolist() for each in np.unique(chosen[order], return_index=True))
    for expert, (start, stop) in zip(experts, itertools.pairwise([*starts, pairs]), strict=True):
        y, x = (each.narrow(1, start, stop - start).contiguous() for each in (results, rows))
        matrix = View(backend, weight, plan.weight).narrow(0, expert, 1)
        if plan.format:
            packed = matrix.contiguous().storage
            backend.quantized_gemm(y.storage, x.storage, packed, format=plan.format, m=stop - start, n=n, k=k)
        else:
            backend.gemm(y.storage, x.storage, weight, plan=Gemm(x.layout, matrix.permute(0, 2, 1).layout))
    places = View.of(backend, np.argsort(order)).storage
    backend.index_select(dst, results.storage, places, outer=1, dim=pairs, inner=n, id_count=pairs)
