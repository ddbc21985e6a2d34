"""Run the conformance suite on a backend."""

import argparse
import os
from pathlib import Path

from xnpy.cli.progress import progress
from xnpy.core.errors import ArgumentError, needs

_FAILURES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "backend", nargs="?", default="cpu", metavar="BACKEND", help="a name or module:Class (default: cpu)"
    )
    parser.add_argument("-k", dest="keyword", default="", metavar="TEXT", help="only the cases whose id contains TEXT")
    parser.add_argument("--seed", type=int, default=0, help="draw other data (default: 0)")
    parser.add_argument("--large", action="store_true", help="add the cases past 2**31 and 2**32 elements")
    parser.add_argument(
        "--expected-failures", type=Path, metavar="FILE", help="lines of `case id or pattern  # reason`"
    )
    parser.add_argument(
        "--timeout", type=float, default=120.0, metavar="SECONDS", help="when a case counts as hung (default: 120)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every result as JSON")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the table as Markdown")
    parser.add_argument("--list", action="store_true", help="print the ids of the cases, and run nothing")


def _write(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    # Through a link, the file that it names is replaced and the link stays.
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def run(options: argparse.Namespace) -> int:
    from xnpy import conformance

    cases = conformance.select_cases(options.keyword, large=options.large)
    if options.list and cases:
        print("\n".join(case.id for case in cases))
        return 0
    for path in (options.json, options.markdown):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ArgumentError(needs("conformance", "a report's path", "a file in a folder that exists", path))
    with progress(len(cases)) as advance:
        report = conformance.run(
            options.backend,
            keyword=options.keyword,
            seed=options.seed,
            large=options.large,
            timeout=options.timeout,
            expected_failures=options.expected_failures,
            on_result=lambda result: advance(result.op),
        )
    # The first failure of each op, then the second of each, and so on.
    by_op: dict[str, list[conformance.Result]] = {}
    for failure in report.failures:
        by_op.setdefault(failure.op, []).append(failure)
    shown = [failures[turn] for turn in range(_FAILURES_SHOWN) for failures in by_op.values() if turn < len(failures)][
        :_FAILURES_SHOWN
    ]
    for failure in shown:
        print(report.explain(failure), end="\n\n")
    if len(report.failures) > len(shown):
        print(f"{len(report.failures) - len(shown)} more failures are not shown; --json lists them all.\n")
    print(report.table(), report.summary(), sep="\n\n")
    if options.json:
        _write(options.json, report.to_json())
    if options.markdown:
        _write(options.markdown, report.to_markdown())
    return 0 if report.passed else 1
