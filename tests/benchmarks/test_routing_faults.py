import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow


def verdicts(fault, cases):
    """The lines that the tool prints for the faults and cases with these texts."""
    done = python(ROOT / "benchmarks/routing_faults.py", "-k", fault, "--cases", cases, "--verbose")
    assert done.returncode == 0, done.stderr
    return [line.strip() for line in done.stdout.splitlines()]


def test_a_dropped_offset_is_caught_by_a_case_that_has_one():
    lines = verdicts("src.byte_offset + plan.src.offset * size  ->  src.byte_offset", "conv2d/float32/3x5x1,")
    assert lines[0].startswith("cpu/convolution.py:")
    assert lines[1].startswith("caught: conv2d/float32/3x5x1,")
    assert "2 caught" in lines


def test_a_fault_survives_the_cases_in_which_it_changes_nothing():
    lines = verdicts("src.byte_offset + plan.src.offset * size  ->  src.byte_offset", "conv2d/float32/nan,")
    assert lines[1] == "changes no value in any case: 0"
    assert "0 caught" in lines


def test_an_overrun_of_the_scratch_memory_by_a_few_bytes_is_caught():
    lines = verdicts("SCRATCH_BYTES // 2  ->  SCRATCH_BYTES", "8x2x190624")
    assert "caught: quantized_gemm/float32/q8_0,longest,8x2x190624" in lines
    assert lines[-5].split()[0] == lines[-4].split()[0], lines
