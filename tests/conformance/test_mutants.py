"""The suite fails every backend that has one subtle fault, and for that fault."""

import pytest
from mutants import MUTANTS
from mutants.life_cycle import Queued

from xnpy.backends.numpy import NumpyBackend
from xnpy.conformance import Outcome, run_case, select_cases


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
    assert run_case(NumpyBackend(), case).outcome is Outcome.PASSED


class AddsInAnyOrder(NumpyBackend):
    """Takes freedoms that the contract gives: products summed in order, and adding scatters in a changing order."""

    _step = 1

    def gemm(self, dst, lhs, rhs, *, plan):
        a, b = lhs.strided(plan.lhs), rhs.strided(plan.rhs)
        dst.strided(plan.dst)[...] = sum(a[:, :, i, None] * b[:, None, i] for i in range(plan.k))

    def scatter_add(self, dst, src, ids, **sizes):
        self._step = -self._step
        shape = sizes["outer"], sizes["id_count"], sizes["inner"]
        super().scatter_add(dst, *(self.from_numpy(x.dense(*shape)[:, :: self._step]) for x in (src, ids)), **sizes)


@pytest.mark.parametrize(
    ("backend", "keyword"),
    [
        (Queued, "index_select/float32"),
        (AddsInAnyOrder, "gemm/float32/positive"),
        (AddsInAnyOrder, "gemm/float32/1x7x5x20000"),
        (AddsInAnyOrder, "scatter_add/float32"),
    ],
)
def test_what_the_contract_allows_is_no_fault(backend, keyword):
    results = [run_case(backend(), case) for case in select_cases() if case.id.startswith(keyword)]
    assert {result.outcome for result in results} == {Outcome.PASSED}, [result.detail for result in results]


def test_there_are_enough_mutants():
    assert len(MUTANTS) > 100
