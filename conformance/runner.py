"""The two ways to run the suite: as a whole with a report, and as a pytest test."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

from xnpy.conformance.case import Case
from xnpy.conformance.cases import all_cases
from xnpy.conformance.expectations import ExpectedFailures
from xnpy.conformance.isolation import IsolatedRun
from xnpy.conformance.judge import run_case
from xnpy.conformance.keywords import matching
from xnpy.conformance.releases import RELEASES, checked_release, ids_of
from xnpy.conformance.report import DEFAULT_TIMEOUT, Report, replay_command
from xnpy.conformance.result import Outcome, Result
from xnpy.core.backend import Backend
from xnpy.core.cores import usable_cores
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.scalars import as_int, as_size

_MOST_JOBS: Final = 256
_MOST_JOBS_BY_DEFAULT: Final = 8
_CASES_WORTH_A_JOB: Final = 1000


def select_cases(keyword: str = "", *, large: bool = False, release: str | None = None) -> list[Case]:
    """The conformance cases whose id contains `keyword`, grouped by op.

    A `keyword` with `*` is a pattern for the whole id, so `"gemm/*"` leaves out `scaled_gemm`.

    `large` adds the cases past `2**31` and `2**32` elements, which need up to 13 GB on the device. `release`, such as
    `"0.1"`, keeps only the cases that this release of xnpy had.
    """
    ids = set(matching([case.id for case in all_cases()], keyword))
    cases = [case for case in all_cases() if case.id in ids and (large or not case.large)]
    if (release := checked_release(release)) == RELEASES[-1]:
        return cases
    return [case for case in cases if case.id in ids_of(release)]


def checked_cases(keywords: Sequence[str], *, large: bool, release: str | None) -> list[Case]:
    """The cases that any of `keywords` selects. Each must select one, or a misspelt one would pass unseen."""
    ids, release = set[str](), checked_release(release)
    for keyword in keywords:
        if not (cases := select_cases(keyword, large=large, release=release)):
            wanted = (
                f"part of the id of a case of release {release}, such as softmax/float32, or a pattern for a whole id"
            )
            raise ArgumentError(needs("conformance", "keyword", wanted, repr(keyword)))
        ids.update(case.id for case in cases)
    return [case for case in all_cases() if case.id in ids]


def _checked_jobs(jobs: int | None, backend: str, cases: int) -> int:
    if jobs is not None:
        return as_int("conformance", "jobs", jobs, 1, _MOST_JOBS)
    # Another device may serve one process at a time, or have no memory for more.
    most = min(usable_cores(), _MOST_JOBS_BY_DEFAULT) if backend in ("cpu", "numpy") else 1
    return min(most, cases // _CASES_WORTH_A_JOB + 1)


def run(
    backend: str,
    *,
    keyword: str = "",
    seed: int = 0,
    large: bool = False,
    expected_failures: str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    on_result: Callable[[Result], None] | None = None,
    release: str | None = None,
    jobs: int | None = None,
    more_keywords: Sequence[str] = (),
) -> Report:
    """Run the conformance suite on `backend`, a registered name or `module:Class`, and return a `Report`.

    `keyword`, `large` and `release` choose the cases as in `select_cases`, and `seed` draws other data for them.
    Each of `more_keywords` adds its cases to those of `keyword`, as another `-k` does.
    `expected_failures` is a file with lines of `pattern  # reason`, for the cases that are known to fail.
    `on_result` is called with each `Result` as its case ends.

    The backend runs in `jobs` child processes, so a crash fails only the case that caused it. So does a hang, which is
    a case that takes longer than `timeout` seconds. By default `cpu` and `numpy` get up to 8 jobs, one for each core
    and each 1,000 cases, and any other backend gets one.

    Raises `BackendUnavailableError` if the backend does not start, and `ArgumentError` if a keyword matches no case.
    """
    if not isinstance(backend, str):
        raise ArgumentError(needs("conformance", "backend", 'a name or "module:Class"', repr(backend)))
    if not 0 < timeout <= 1e6:
        raise ArgumentError(needs("conformance", "timeout", "more than 0 and at most 1e6 seconds", timeout))
    seed, release = as_size("conformance", "seed", seed), checked_release(release)
    more_keywords = [more_keywords] if isinstance(more_keywords, str) else more_keywords
    cases = checked_cases([keyword, *more_keywords], large=large, release=release)
    expectations = ExpectedFailures.read(expected_failures, (case.id for case in all_cases()))
    started, by_id, jobs = time.perf_counter(), {}, _checked_jobs(jobs, backend, len(cases))
    isolated = IsolatedRun(backend, cases, expectations, seed=seed, timeout=timeout, jobs=jobs)
    with contextlib.closing(isolated.results()) as arriving:
        for result in arriving:
            by_id[result.id] = result
            if on_result:
                on_result(result)
    seconds, results = time.perf_counter() - started, [by_id[case.id] for case in cases]
    read_back = {result.op for result in results if result.read_back}
    origins = {op: "host" if op in read_back else origin for op, origin in isolated.origins.items()}
    return Report(backend, release, seed, large, results, origins, seconds, expected_failures, timeout)


def pytest_suite(
    backend: Backend[Any] | str,
    *,
    seed: int = 0,
    large: bool = False,
    expected_failures: str | os.PathLike[str] | None = None,
    release: str | None = None,
) -> Callable[..., None]:
    """A pytest test that runs each conformance case on `backend`. Assign it to a name that starts with `test_`.

    `backend` is an instance, a registered name or `module:Class`, and the other arguments are those of `run`. An
    unsupported case is skipped, and an expected failure is an xfail. The cases run in pytest's own process, so a
    backend that crashes ends the whole run.
    """
    import pytest

    seed, cases = as_size("conformance", "seed", seed), select_cases(large=large, release=release)
    expectations = ExpectedFailures.read(expected_failures, (case.id for case in all_cases()))
    name = backend if isinstance(backend, str) else f"{type(backend).__module__}:{type(backend).__name__}"

    @pytest.mark.parametrize("case", cases, ids=[case.id for case in cases])
    def test_conformance(case: Case) -> None:
        result = expectations.apply(run_case(backend, case, seed=seed))
        if result.outcome is Outcome.FAILED:
            replay = replay_command(name, result, seed=seed, large=large, expected_failures=expected_failures)
            pytest.fail(f"{result.detail}\nreplay: {replay}", pytrace=False)
        if result.outcome is Outcome.EXPECTED_FAILURE:
            pytest.xfail(result.detail)
        if result.outcome is Outcome.UNSUPPORTED:
            pytest.skip(f"unsupported: {result.detail}")

    return test_conformance
