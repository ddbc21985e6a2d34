"""The onnx package's own cases. Each passes or is refused at load, and none gives a wrong result."""

import onnx_cases
import pytest

pytestmark = pytest.mark.slow


def _outcomes(cases, device, **options):
    outcomes = {}
    for case in cases:
        try:
            outcomes[case.name] = onnx_cases.passes(case, device, **options)
        except Exception as error:
            error.add_note(f"in {case.name}")
            raise
    return outcomes


def test_nine_in_ten_pass_and_the_others_are_refused(tuned):
    outcomes = _outcomes(onnx_cases.node_cases(), tuned)
    assert len(outcomes) > 1500
    assert sum(outcomes.values()) > 0.9 * len(outcomes)


def test_they_pass_when_their_inputs_are_constants():
    """Small constants are folded on the host, in NumPy. An expanded case would only repeat its parts."""
    cases = [case for case in onnx_cases.node_cases() if "_expanded" not in case.name]
    assert sum(_outcomes(cases, "cpu", folded=True).values()) > 0.9 * len(cases)
