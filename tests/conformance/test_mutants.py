"""The suite fails every backend that has one subtle fault, and for that fault."""

import numpy as np
import pytest
from mutants import MUTANTS
from mutants.life_cycle import Queued
from mutants.making import load, store
from mutants.optional import KeepsItsLastBuffers, OwnQueue, Pooled
from mutants.state import Packs
from mutants.successions import Tapes
from support import optional_cases

from xnpy import float32
from xnpy.backends.cpu import CpuBackend
from xnpy.backends.numpy import NumpyBackend
from xnpy.conformance import Outcome, run_case, select_cases
from xnpy.core.formats import QUANT_FORMATS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", MUTANTS)
def test_the_suite_catches(name):
    mutant = MUTANTS[name]
    backend, cases = mutant.backend(), [case for case in select_cases() if case.id.startswith(mutant.cases)]
    assert cases, f"no id starts with {mutant.cases}"
    for case in cases:
        result = run_case(backend, case)
        if result.outcome is Outcome.FAILED:
            break
    else:
        pytest.fail(f"{name} survived {len(cases)} cases")
    assert "Traceback" not in result.detail, result.detail
    assert mutant.complaint in result.detail
    assert run_case(CpuBackend() if case.id in optional_cases() else NumpyBackend(), case).outcome is Outcome.PASSED


def test_a_pool_that_never_releases_is_caught_although_it_already_holds_such_blocks():
    backend = type("Used", (MUTANTS["ReleasesNothing"].backend,), {})()
    [case] = select_cases("release_memory/float32/gives")
    assert ["still held" in run_case(backend, case).detail for _ in range(3)] == [True] * 3


class AddsInAnyOrder(NumpyBackend):
    """Takes freedoms that the contract gives: products summed in order, and adding scatters in a changing order."""

    _step = 1

    def gemm(self, dst, lhs, rhs, *, plan):
        a, b = lhs.strided(plan.lhs), rhs.strided(plan.rhs)
        dst.strided(plan.dst)[...] = sum(a[:, :, i, None] * b[:, None, i] for i in range(plan.k))

    def scatter_add(self, dst, src, ids, **sizes):
        # Another thread may turn it again between src and ids.
        step = self._step = -self._step
        shape = sizes["outer"], sizes["id_count"], sizes["inner"]
        super().scatter_add(dst, *(self.from_numpy(x.dense(*shape)[:, ::step]) for x in (src, ids)), **sizes)


class RoundsItsOperands(NumpyBackend):
    """Rounds activations to int8 in the longest blocks that it may, and the weight's values to their dtype."""

    quantized_formats = frozenset(QUANT_FORMATS)

    def rounded(self, x):
        blocks = x.reshape(-1, 32 if x.shape[1] % 256 else 256)
        step = np.abs(blocks).max(axis=1, keepdims=True) / 127
        return (np.rint(blocks / np.where(step, step, 1)) * step).reshape(x.shape)

    def values(self, weight, dtype, format, n, k):
        self.dequantize(values := self.alloc_uninit(dtype, count=n * k), weight, format=format, count=n * k)
        return load(values, n, k)

    def quantized_gemm(self, dst, src, weight, *, format, m, n, k):
        store(dst, self.rounded(load(src, m, k)) @ self.values(weight, dst.dtype, format, n, k).T)


class TakesMinimumsUnrounded(RoundsItsOperands):
    """For Q4_1, whose minimums multiply the sums of the activations as they came."""

    def quantized_gemm(self, dst, src, weight, *, format, m, n, k):
        x, minimums = load(src, m, k), load(weight, n, k // 32, 20).view("<f2")[..., 1].repeat(32, axis=1)
        store(dst, self.rounded(x) @ (self.values(weight, float32, format, n, k) - minimums).T + x @ minimums.T)


@pytest.mark.parametrize(
    ("backend", "keyword"),
    [
        (Queued, "index_select/float32"),
        *((Packs, f"gemm/float32/{story},typical") for story in ("rewritten", "reallocated", "repeated", "frees")),
        (Packs, "model/float32/decoder,batch=1"),
        *((Tapes, start) for start in ("capture/float32/long", "capture/float32/many", "gemm/float32/replayed-with")),
        (Packs, "gemm/float32/after-"),
        (KeepsItsLastBuffers, "gemm/float32/frees,typical-heads"),
        *((Pooled, op) for op in ("lend", "borrow", "memory_stats", "release_memory", "alloc_uninit/float32/frees")),
        (OwnQueue, "adopt/float32/reads"),
        (AddsInAnyOrder, "gemm/float32/positive"),
        (AddsInAnyOrder, "gemm/float32/1x7x5x20000"),
        (AddsInAnyOrder, "scatter_add/float32"),
        (RoundsItsOperands, "quantized_gemm/float32/q6_k"),
        (RoundsItsOperands, "quantized_gemm/bfloat16/q4_k"),
        (RoundsItsOperands, "quantized_gemm/float16/q5_0"),
        (TakesMinimumsUnrounded, "quantized_gemm/float32/q4_1"),
    ],
)
def test_what_the_contract_allows_is_no_fault(backend, keyword):
    results = [run_case(backend(), case) for case in select_cases() if case.id.startswith(keyword)]
    assert {result.outcome for result in results} == {Outcome.PASSED}, [result.detail for result in results]


def test_there_are_enough_mutants():
    assert len(MUTANTS) > 400
