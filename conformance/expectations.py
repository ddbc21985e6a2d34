"""A backend's own list of the cases that it is known to fail."""

import dataclasses
import fnmatch
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from xnpy.conformance.result import Outcome, Result
from xnpy.core.errors import FileFormatError


@dataclass(frozen=True)
class _Line:
    """An id or a pattern, with the cases that it matches and the outcomes of those that have run."""

    pattern: str
    reason: str
    ids: frozenset[str]
    outcomes: dict[str, Outcome] = dataclasses.field(default_factory=dict)

    @property
    def is_stale(self) -> bool:
        """Only known once all its cases have run, as any other might be the one that fails."""
        seen = self.outcomes.values()
        return len(seen) == len(self.ids) and Outcome.PASSED in seen and Outcome.FAILED not in seen


@dataclass(frozen=True)
class ExpectedFailures:
    """The lines of the file, for one run. They are strict: a line none of whose cases fails is a failure."""

    lines: Sequence[_Line] = ()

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
        ids, listed = list(known_ids), {}
        for number, line in enumerate(lines, 1):
            pattern, _, reason = (part.strip() for part in line.partition("#"))
            if not pattern:
                continue
            if not (matched := fnmatch.filter(ids, pattern)):
                raise FileFormatError(f"{path}, line {number}: {pattern!r} matches no case")
            listed[pattern] = _Line(pattern, reason, frozenset(matched))
        return ExpectedFailures(list(listed.values()))

    def apply(self, result: Result) -> Result:
        """A listed case that failed becomes an expected failure. The case that shows a line to be stale fails."""
        lines = [line for line in self.lines if result.id in line.ids]
        for line in lines:
            line.outcomes[result.id] = result.outcome
        if lines and result.outcome is Outcome.FAILED:
            detail = lines[0].reason or result.detail
            return dataclasses.replace(result, outcome=Outcome.EXPECTED_FAILURE, detail=detail)
        if not (stale := next((line.pattern for line in lines if line.is_stale), "")):
            return result
        if stale == result.id:
            detail = f"passed, but {stale!r} lists it as an expected failure"
        else:
            detail = f"{stale!r} is listed as an expected failure, but none of its cases failed. This was the last"
        return dataclasses.replace(result, outcome=Outcome.FAILED, detail=detail, stale_pattern=stale)
