"""xnpy's conformance suite, with one test for each case."""

from xnpy.conformance import pytest_suite

test_conformance = pytest_suite("opencl")
