import pytest
from support import python

from xnpy import conformance


def assert_clean(report):
    assert not report.failures, "\n".join(map(report.explain, report.failures[:10]))
    assert report.counts[conformance.Outcome.PASSED] == len(report.results) > 0


def test_every_case_passes(device):
    report = conformance.run(device.name, large=device.name.startswith("cuda"))
    print(report.summary())
    assert_clean(report)
    if device.name != "numpy":
        assert "host" not in report.origins.values()


def test_convolutions_pass_without_cudnn(cuda, monkeypatch):
    monkeypatch.setenv("XNPY_CUDNN", "0")
    assert_clean(conformance.run("cuda", keyword="conv"))


@pytest.mark.parametrize(
    "keyword", ["to_dtype/float16/from-float", "to_dtype/float32/from-float16", "to_dtype/bfloat16/from-float32"]
)
def test_kernels_with_a_path_of_their_own_for_avx2_are_portable(keyword):
    done = python("-m", "xnpy", "conformance", "cpu", "-k", keyword, XNPY_CPU_TARGET="generic")
    assert done.returncode == 0, done.stdout + done.stderr
