import json

import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow


def test_the_ops_of_a_model_are_recorded_checked_and_listed_worst_first(tmp_path):
    pytest.importorskip("transformers")
    options = ["--model", "mobilenet", "--op", "hardtanh", "--rounds", "1", "--json", tmp_path / "rows.json"]
    done = python(ROOT / "benchmarks/corners.py", *options)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    speedups = [float(line.split("x")[0]) for line in lines if "hardtanh(" in line]
    calls = [row["call"] for row in json.loads((tmp_path / "rows.json").read_text())["results"]]
    assert speedups == sorted(speedups) and len(speedups) == len(set(calls))
    assert any(call.startswith("hardtanh(1x1280x7x7,") for call in calls)
