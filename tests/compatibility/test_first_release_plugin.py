"""A plugin that was written for 0.1.0 passes today's suite, and gets each newer op through its default."""

import hashlib

import pytest
from support import ROOT, optional_cases

from xnpy import DType, conformance
from xnpy.conformance import Outcome

NEWER_OPS = {"gather_strided", "scaled_gemm", "run_program", "fused_product", "search_sorted", "resample", "model"}
NEWER_OPS_ON_THE_HOST = {"sort", "scatter_strided", "reduce_prod", "cumulative_prod", "nonzero"}
NEWER_DTYPES = {DType.int8, DType.int16, DType.uint16, DType.uint64, DType.float8_e4m3fn, DType.float8_e5m2}


def test_it_has_not_been_edited():
    source = (ROOT / "tests/helpers/first_release_plugin.py").read_text(encoding="utf-8")
    assert hashlib.sha256(source.encode()).hexdigest()[:16] == "b9edb720c31d6005"


@pytest.mark.slow
def test_it_passes_all_but_what_needs_a_newer_dtype_or_an_optional_member():
    report = conformance.run("first_release_plugin:FirstReleaseBackend")
    assert report.passed, "\n".join(map(report.explain, report.failures[:10]))
    unsupported = {result.id for result in report.results if result.outcome is Outcome.UNSUPPORTED}
    assert unsupported == optional_cases() | {
        case.id for case in conformance.select_cases() if case.dtypes & NEWER_DTYPES
    }
    assert not unsupported & {case.id for case in conformance.select_cases(release="0.1")}
    # Its default only hands the parts to the plugin's copy.
    assert report.origins["assemble"] == "own"
    assert {report.origins[op] for op in NEWER_OPS} == {"composed"}
    assert {report.origins[op] for op in NEWER_OPS_ON_THE_HOST} == {"host"}
