"""Progress never ends the work that it reports."""

import sys

import pytest
from support import run_on_checkout

WORK = """
from xnpy.cli.progress import progress
with progress(100) as advance:
    for _ in range(100):
        advance("step")
print("done")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_stderr_may_be_closed_or_full(redirection):
    done = run_on_checkout(["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-c", WORK], PYTHONUNBUFFERED="")
    assert (done.returncode, done.stdout) == (0, "done\n")
