"""What became of a case."""

import enum
from dataclasses import dataclass

from xnpy.conformance.case import Case
from xnpy.core.dtypes import DType


class Outcome(enum.StrEnum):
    """How a case ended. Each value is the string that the JSON report holds."""

    PASSED = "passed"
    """The backend did what the contract asks."""
    FAILED = "failed"
    """A wrong result, a stray write, a missing or unexpected error, a crash or a hang.

    A case also fails if it is the last to run of an expected failure's cases, and none of them failed.
    """
    UNSUPPORTED = "unsupported"
    """The backend lacks what the case needs, such as a dtype, a unary kind, an optional member or enough memory."""
    EXPECTED_FAILURE = "expected_failure"
    """The case failed, and the backend's file of expected failures lists it."""


@dataclass(frozen=True)
class Result:
    """The outcome of one case on one backend."""

    id: str
    """The case's id, `op/dtype/label`."""
    op: str
    """The member of `Backend` that the case checks, or `"model"`."""
    dtype: DType
    """The dtype in the case's id."""
    outcome: Outcome
    """How the case ended."""
    detail: str = ""
    """Why the case failed or is unsupported, or the listed reason for an expected failure. Empty for a pass."""
    seconds: float = 0.0
    """How long the case ran. It is 0 if the case was not run, crashed or hung."""
    read_back: bool = False
    """Whether the op called `to_numpy` while it ran. Only a case that is one call, and passes, records this."""
    reached_own: bool | None = None
    """Whether the call reached the backend's own code for the op. None unless the case is one call that has work."""
    stale_pattern: str = ""
    """If the case fails only because an expected failure did not happen, the id or pattern that lists it."""


def result_of(case: Case, outcome: Outcome, detail: str = "") -> Result:
    return Result(case.id, case.op, case.dtype, outcome, detail)
