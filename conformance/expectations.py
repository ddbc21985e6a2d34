"""A backend's own list of the cases that it is known to fail."""

import dataclasses
import fnmatch
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from xnpy.conformance.result import Outcome, Result
from xnpy.core.errors import FileFormatError


@dataclass(frozen=True)
class ExpectedFailures:
    """Case ids, or patterns with `*`, each with its reason. They are strict: a listed case that passes is a failure."""

    reasons: dict[str, str] = dataclasses.field(default_factory=dict)

    @staticmethod
    def read(path: str | os.PathLike[str] | None, known_ids: Iterable[str]) -> "ExpectedFailures":
        """Read lines of `pattern  # reason`.

        A pattern that matches no case is an error, so the file cannot go stale.
        """
        if path is None:
            return ExpectedFailures()
        try:
            lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise FileFormatError(f"{path}: cannot read the expected failures: {error}") from error
        ids, reasons = list(known_ids), {}
        for number, line in enumerate(lines, 1):
            pattern, _, reason = (part.strip() for part in line.partition("#"))
            if pattern and not fnmatch.filter(ids, pattern):
                raise FileFormatError(f"{path}, line {number}: {pattern!r} matches no case")
            if pattern:
                reasons[pattern] = reason
        return ExpectedFailures(reasons)

    def apply(self, result: Result) -> Result:
        """A listed case that failed becomes an expected failure, and one that passed becomes a failure."""
        pattern = next((pattern for pattern in self.reasons if fnmatch.fnmatchcase(result.id, pattern)), None)
        if pattern is None or result.outcome is Outcome.UNSUPPORTED:
            return result
        if result.outcome is Outcome.PASSED:
            detail = f"passed, but {pattern!r} lists it as an expected failure"
            return dataclasses.replace(result, outcome=Outcome.FAILED, detail=detail)
        return dataclasses.replace(
            result, outcome=Outcome.EXPECTED_FAILURE, detail=self.reasons[pattern] or result.detail
        )
