"""The outcome of a run, as text, Markdown and JSON."""

import collections
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from xnpy.conformance.origins import Origin
from xnpy.conformance.result import Outcome, Result
from xnpy.core.dtypes import BY_WIDTH, DType

_COLUMNS: Final = {
    dtype: dtype.name.removeprefix("float8_").replace("uint", "u").replace("int", "i").replace("float", "f")
    for dtype in BY_WIDTH
}
_LEGEND: Final = "A cell counts the cases that passed. F marks failures, X expected failures, and - unsupported cases."
_SHARE_LEGEND: Final = "own 3/8 means that the backend's code got 3 of 8 single calls, and a default the others."

DEFAULT_TIMEOUT: Final = 120.0


def replay_command(
    backend: str,
    failure: Result,
    *,
    seed: int,
    large: bool,
    expected_failures: str | os.PathLike[str] | None,
    timeout: float = DEFAULT_TIMEOUT,
) -> str:
    """The command line that repeats a failure, with every option that can decide its outcome."""
    options = ["--seed", str(seed)] * bool(seed) + ["--large"] * large
    if expected_failures is not None:
        options += ["--expected-failures", os.fspath(expected_failures)]
    if timeout != DEFAULT_TIMEOUT:
        options += ["--timeout", f"{timeout:g}"]
    return shlex.join(["xnpy", "conformance", backend, "-k", failure.stale_pattern or failure.id, *options])


@dataclass(frozen=True)
class Report:
    """The results of one `run` of the suite on one backend, and the settings of that run."""

    backend: str
    """The name or `module:Class` that `run` was given."""
    release: str
    """The release of xnpy whose cases were run, such as `"0.2"`."""
    seed: int
    """The seed from which, together with its id, each case drew its data."""
    large: bool
    """Whether the cases past `2**31` and `2**32` elements were included."""
    results: Sequence[Result]
    """A result for each case, in the order of `select_cases`."""
    origins: Mapping[str, Origin]
    """Whose code served each op.

    `"own"` is the backend's code, `"composed"` a default that is made of other ops on the device, `"host"` an op that
    goes through NumPy, and `"absent"` an optional member that the backend lacks.
    """
    seconds: float
    """How long the whole run took."""
    expected_failures: str | os.PathLike[str] | None = None
    """The file of expected failures, if the run had one."""
    timeout: float = DEFAULT_TIMEOUT
    """The seconds after which a case counted as hung."""

    @property
    def counts(self) -> dict[Outcome, int]:
        """The number of cases with each `Outcome`, including the outcomes that no case had."""
        found = collections.Counter(result.outcome for result in self.results)
        return {outcome: found[outcome] for outcome in Outcome}

    @property
    def failures(self) -> list[Result]:
        """The results whose outcome is `Outcome.FAILED`. Expected failures are not among them."""
        return [result for result in self.results if result.outcome is Outcome.FAILED]

    @property
    def passed(self) -> bool:
        """Whether no case failed and at least one passed."""
        return not self.failures and self.counts[Outcome.PASSED] > 0

    def explain(self, failure: Result) -> str:
        """The text that `xnpy conformance` prints for a failure: its id, its detail and a command to replay it."""
        replay = replay_command(
            self.backend,
            failure,
            seed=self.seed,
            large=self.large,
            expected_failures=self.expected_failures,
            timeout=self.timeout,
        )
        return "\n    ".join([f"FAILED {failure.id}", *failure.detail.splitlines(), f"replay: {replay}"])

    def summary(self) -> str:
        """One line with the backend, the number of cases with each outcome, the time and the release."""
        return self._counted(f" in {self.seconds:.1f} s")

    def _counted(self, duration: str = "") -> str:
        counts = ", ".join(f"{count} {_in_words(outcome, count)}" for outcome, count in self.counts.items())
        warning = "" if self.counts[Outcome.PASSED] else ". Nothing passed, so this is not a pass"
        return f"{self.backend}: {counts}{duration}, with the cases of release {self.release}{warning}"

    def _partly_own(self) -> dict[str, str]:
        """The origin, with its share of the calls, of each own op that left some of them to a default."""
        calls = collections.Counter((result.op, result.reached_own) for result in self.results)
        return {
            op: f"own {calls[op, True]}/{calls[op, True] + calls[op, False]}"
            for op, origin in self.origins.items()
            if origin == "own" and calls[op, False]
        }

    def _legend(self) -> list[str]:
        return [_LEGEND, _SHARE_LEGEND] if self._partly_own() else [_LEGEND]

    def _rows(self) -> list[list[str]]:
        cells: dict[str, dict[DType, collections.Counter[Outcome]]] = {}
        for result in self.results:
            cells.setdefault(result.op, collections.defaultdict(collections.Counter))[result.dtype][result.outcome] += 1
        origins = {**self.origins, **self._partly_own()}
        body = [[op, origins.get(op, ""), *(_cell(row[dtype]) for dtype in _COLUMNS)] for op, row in cells.items()]
        return [["op", "origin", *_COLUMNS.values()], *body]

    def table(self) -> str:
        """A table for a terminal, with a row for each op and a column for each dtype. A cell counts the outcomes."""
        return "\n".join([*aligned(self._rows(), left=2), *self._legend()])

    def to_markdown(self) -> str:
        """The table of ops and dtypes as Markdown, followed by the counts, for a plugin's README."""
        header, *body = self._rows()
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * 2 + ["--:"] * len(_COLUMNS), *body)]
        return "\n".join([*lines, "", *self._legend(), "", self._counted(), ""])

    def to_json(self) -> str:
        """The settings, the counts, the origins and every result, as the JSON document that `--json` writes."""
        document = {
            "format": 1, "backend": self.backend, "release": self.release, "seed": self.seed, "large": self.large,
            "passed": self.passed, "seconds": self.seconds, "counts": self.counts,
            "origins": dict(sorted(self.origins.items())),
            "results": [vars(result) | {"dtype": result.dtype.name} for result in self.results],
        }  # fmt: skip
        return json.dumps(document, indent=1) + "\n"


def aligned(rows: Sequence[Sequence[str]], *, left: int) -> list[str]:
    """The lines of a table whose first `left` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]).rstrip()
        for row in rows
    ]


def _in_words(outcome: Outcome, count: int) -> str:
    return f"expected failure{'s' * (count != 1)}" if outcome is Outcome.EXPECTED_FAILURE else outcome


def _cell(outcomes: collections.Counter[Outcome]) -> str:
    marks = ((Outcome.PASSED, ""), (Outcome.FAILED, "F"), (Outcome.EXPECTED_FAILURE, "X"))
    parts = [f"{outcomes[outcome]}{mark}" for outcome, mark in marks if outcomes[outcome]]
    return " ".join([*parts, *["-"] * bool(outcomes[Outcome.UNSUPPORTED])])
