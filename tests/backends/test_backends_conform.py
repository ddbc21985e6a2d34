import pytest
from support import optional_cases, python

from xnpy import conformance


def assert_clean(report, unsupported=frozenset()):
    assert not report.failures, "\n".join(map(report.explain, report.failures[:10]))
    assert {result.id for result in report.results if result.outcome is not conformance.Outcome.PASSED} == unsupported
    assert report.passed


def test_the_first_releases_float32_cases_pass(device):
    assert_clean(conformance.run(device.name, keyword="/float32/", release="0.1", jobs=1))


@pytest.mark.slow
def test_every_case_passes(device):
    is_gpu = device.name.startswith("cuda")
    report = conformance.run(device.name, large=is_gpu, jobs=4 if is_gpu else 1)
    print(report.summary())
    assert_clean(report, optional_cases() if device.name == "numpy" else set())
    if device.name != "numpy":
        assert "host" not in report.origins.values()


def test_convolutions_pass_without_cudnn(cuda, monkeypatch):
    monkeypatch.setenv("XNPY_CUDNN", "0")
    assert_clean(conformance.run("cuda", keyword="conv"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keyword", ["to_dtype/float16/from-float", "to_dtype/float32/from-float16", "to_dtype/bfloat16/from-float32"]
)
def test_kernels_with_a_path_of_their_own_for_avx2_are_portable(keyword):
    done = python("-m", "xnpy", "conformance", "cpu", "-k", keyword, XNPY_CPU_TARGET="generic")
    assert done.returncode == 0, done.stdout + done.stderr
