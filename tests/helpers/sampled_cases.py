"""Run one share of a sample of the conformance cases on cpu, in this process: `sampled_cases.py STEP SHARE SHARES`."""

import collections
import platform
import sys

import xnpy
from xnpy import conformance

if __name__ == "__main__":
    step, share, shares = map(int, sys.argv[1:])
    cases = conformance.select_cases()
    firsts = {(case.op, case.dtype): case.id for case in reversed(cases)}
    sample = {*firsts.values(), *(case.id for case in cases[::step])}
    # Whole ops, so that no two shares compile one kernel.
    ops = sorted({case.op for case in cases})[share::shares]
    backend, outcomes = xnpy.backend("cpu"), collections.Counter()
    for case in cases:
        if case.id in sample and case.op in ops:
            result = conformance.run_case(backend, case)
            outcomes[str(result.outcome)] += 1
            if result.outcome is not conformance.Outcome.PASSED:
                print(case.id, result.detail, flush=True)
    print(f"{platform.machine()}: {dict(outcomes)}")
    sys.exit(set(outcomes) != {"passed"})
