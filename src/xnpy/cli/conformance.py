"""Run the conformance suite on a backend."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Final

from xnpy.cli import reports
from xnpy.cli.progress import progress

if TYPE_CHECKING:
    from xnpy.conformance import Report, Result

_FAILURES_SHOWN: Final = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "backend", nargs="?", default="cpu", metavar="BACKEND", help="a name or module:Class (default: cpu)"
    )
    parser.add_argument(
        "-k",
        dest="keywords",
        action="append",
        metavar="TEXT",
        help="only the cases whose id contains TEXT, or matches it if it has a *; repeat it to add more",
    )
    parser.add_argument("--release", help="only the cases of this release of xnpy, such as 0.1 (default: all)")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="run N processes at once (default: the cores for cpu and numpy, else 1)"
    )
    parser.add_argument("--seed", type=int, default=0, help="draw other data (default: 0)")
    parser.add_argument("--large", action="store_true", help="add the cases past 2**31 and 2**32 elements")
    parser.add_argument(
        "--expected-failures", type=Path, metavar="FILE", help="lines of `case id or pattern  # reason`"
    )
    parser.add_argument(
        "--timeout", type=float, default=120.0, metavar="SECONDS", help="when a case counts as hung (default: 120)"
    )
    parser.add_argument("--json", metavar="FILE", help="write every result as JSON; - is stdout")
    parser.add_argument("--markdown", metavar="FILE", help="write the table as Markdown; - is stdout")
    parser.add_argument("--list", action="store_true", help="print the ids of the cases, and run nothing")


def _spread_over_ops(failures: list["Result"]) -> list["Result"]:
    """The first failure of each op, then the second of each, and so on."""
    by_op: dict[str, list[Result]] = {}
    for failure in failures:
        by_op.setdefault(failure.op, []).append(failure)
    return [failure for turn in itertools.zip_longest(*by_op.values()) for failure in turn if failure]


def _explained(report: "Report") -> Iterator[str]:
    """The first failures. Of those that raised the same error at the same line, one stands for all."""
    alike: dict[str, list[Result]] = {}
    for failure in _spread_over_ops(report.failures):
        _, has_traceback, last_frame = failure.detail.rpartition('\n  File "')
        alike.setdefault(last_frame if has_traceback else failure.id, []).append(failure)
    groups = list(alike.values())
    for first, *others in groups[:_FAILURES_SHOWN]:
        ops = ", ".join(dict.fromkeys(failure.op for failure in others))
        yield report.explain(first) + f"\n    the same error ended {len(others)} more, in {ops}" * bool(others)
    if left := sum(map(len, groups[_FAILURES_SHOWN:])):
        yield f"{left} more failures are not shown; --json lists them all."


def run(options: argparse.Namespace) -> int:
    from xnpy import conformance
    from xnpy.conformance.runner import checked_cases

    keywords = options.keywords or [""]
    cases = checked_cases(keywords, large=options.large, release=options.release)
    if options.list:
        print("\n".join(case.id for case in cases))
        return 0
    show = functools.partial(print, file=reports.prepare("conformance", options.json, options.markdown))
    with progress(len(cases)) as advance:
        report = conformance.run(
            options.backend,
            keyword=keywords[0],
            more_keywords=keywords[1:],
            seed=options.seed,
            large=options.large,
            release=options.release,
            jobs=options.jobs,
            timeout=options.timeout,
            expected_failures=options.expected_failures,
            on_result=lambda result: advance(result.op),
        )
    show(*_explained(report), report.table(), report.summary(), sep="\n\n")
    if options.json:
        reports.write(options.json, report.to_json())
    if options.markdown:
        reports.write(options.markdown, report.to_markdown())
    return 0 if report.passed else 1
