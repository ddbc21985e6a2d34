"""What became of a case."""

import enum
from dataclasses import dataclass

from xnpy.conformance.case import Case
from xnpy.core.dtypes import DType


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    EXPECTED_FAILURE = "expected_failure"


@dataclass(frozen=True)
class Result:
    """What became of one case."""

    id: str
    op: str
    dtype: DType
    outcome: Outcome
    detail: str = ""
    seconds: float = 0.0
    read_back: bool = False
    """Whether the op called `to_numpy` while it ran."""


def result_of(case: Case, outcome: Outcome, detail: str = "") -> Result:
    return Result(case.id, case.op, case.dtype, outcome, detail)
