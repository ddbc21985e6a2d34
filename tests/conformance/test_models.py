"""The whole models are really compiled."""

import pytest

from xnpy.conformance import Outcome, run_case, select_cases
from xnpy.conformance.cases import models


@pytest.mark.parametrize(
    "case", [each for each in select_cases("model/float32") if "chain" not in each.id], ids=lambda case: case.id
)
def test_a_compiled_model_is_replayed(device, case, monkeypatch):
    made, compile = [], models.compile
    monkeypatch.setattr(models, "compile", lambda function: made.append(compile(function)) or made[-1])
    assert run_case(device, case).outcome is Outcome.PASSED
    assert ["6 calls, 4 replayed" in each.explain() for each in made] == [True] * case.id.endswith("compiled")


def test_a_model_that_cannot_be_compiled_is_no_pass(monkeypatch):
    encoder = models._encoder
    monkeypatch.setattr(models, "_encoder", lambda w, tokens, keep: tokens.tolist() and encoder(w, tokens, keep))
    result = run_case("numpy", select_cases("model/float32/encoder,compiled")[0])
    assert result.outcome is Outcome.UNSUPPORTED
    assert "reads a tensor back" in result.detail
