import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow

SOAK = ROOT / "benchmarks/soak.py"


def test_a_short_soak_is_right_and_flat(tuned):
    done = python(SOAK, "--backend", tuned.name, "--ops", 30_000)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    *_, last_round, verdict = done.stdout.splitlines()
    assert int(last_round.split()[0]) >= 30_000 and "reserved" in last_round and "memory stayed flat" in verdict


@pytest.mark.parametrize(
    ("sine", "complaint"),
    [("sin(x) * 1.1", "results were wrong"), ("kept.append(x) or sin(x)", "live grew by")],
    ids=["wrong", "leaking"],
)
def test_the_soak_notices_a_fault(sine, complaint):
    code = (
        f"import runpy, xnpy; sin, kept = xnpy.sin, []; xnpy.sin = lambda x: {sine}; "
        f"runpy.run_path({str(SOAK)!r}, run_name='__main__')"
    )
    done = python("-c", code, "--backend", "cpu", "--ops", 2000, "--threads", 2)
    assert done.returncode == 1 and complaint in done.stdout, done.stdout + done.stderr
