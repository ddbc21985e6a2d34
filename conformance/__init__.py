"""The suite that every backend must pass: seeded cases, judged element by element against a float64 reference."""

from xnpy.conformance.case import Case
from xnpy.conformance.judge import run_case
from xnpy.conformance.report import Report
from xnpy.conformance.result import Outcome, Result
from xnpy.conformance.runner import pytest_suite, run, select_cases

__all__ = ["Case", "Outcome", "Report", "Result", "pytest_suite", "run", "run_case", "select_cases"]
