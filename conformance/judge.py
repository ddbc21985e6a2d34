"""Run one case on a backend and judge it."""

import dataclasses
import time
import traceback
import warnings
from typing import Any, Final

import numpy as np

from xnpy.conformance.case import Call, Case, MismatchError, NotOfferedError, Scenario, require
from xnpy.conformance.data import Random, random_for
from xnpy.conformance.operands import Operands, bits, draw, require_close, written_by
from xnpy.conformance.result import Outcome, Result, result_of
from xnpy.conformance.tolerance import Expected
from xnpy.conformance.trail import Trail
from xnpy.core import hooks, registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, describe
from xnpy.core.errors import HostFallbackWarning, UnsupportedError, XnpyError
from xnpy.core.rules import OPS
from xnpy.core.storage import Storage
from xnpy.core.subclass_checks import check_declarations

_HOOK_MODULES: Final = (hooks.__name__, Trail.__module__)


def run_case(backend: Backend[Any] | str, case: Case, *, seed: int = 0) -> Result:
    """Run one of the cases from `select_cases` in this process, and return its `Result`.

    `backend` is an instance, a registered name or `module:Class`. The case's data depends only on its id and `seed`.
    An exception from one of the backend's ops is not raised, but reported in the result. A wrong declaration
    raises `BackendDefinitionError`.
    """
    backend = registry.backend(backend)
    # With a misspelt dtype or kind, its cases would count as unsupported and nothing would fail.
    check_declarations(backend)
    lacking = tuple(case.dtypes - set(backend.dtypes))
    if lacking:
        return result_of(case, Outcome.UNSUPPORTED, f"the backend does not declare {describe(lacking)}")
    started, random = time.perf_counter(), random_for(case.id, seed)
    result, trail = result_of(case, Outcome.PASSED), Trail()
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", HostFallbackWarning)
            if isinstance(case, Scenario):
                case.run(backend, case.dtype, random)
            else:
                has_read_back, visits_host = _judge_call(backend, case, random, trail), OPS[case.op].visits_host
                # Some defaults go through the host only for rare plans. Such a call must not mark the whole op as host.
                is_usual = not (has_read_back and visits_host and visits_host(case.options["plan"]))
                result = dataclasses.replace(result, read_back=has_read_back and is_usual)
    except MismatchError as error:
        result = result_of(case, Outcome.FAILED, str(error))
    except Exception as error:
        if _is_excused(backend, case, error):
            result = result_of(case, Outcome.UNSUPPORTED, str(error))
        else:
            result = result_of(case, Outcome.FAILED, _traceback(error))
    if result.outcome is Outcome.FAILED:
        suspects = ", ".join(trail.suspects(case.op))
        hint = f"{case.op} went to its default, which called the backend's {suspects}\n" if suspects else ""
        result = dataclasses.replace(result, detail=f"{case.describe()}\n{hint}{result.detail}")
    reached_own = None if result.outcome is Outcome.UNSUPPORTED else trail.reached(backend, case.op)
    return dataclasses.replace(result, seconds=time.perf_counter() - started, reached_own=reached_own)


def _traceback(error: Exception) -> str:
    """The error with its last three frames, leaving out those that only follow the call."""
    frames = [
        each
        for each in traceback.walk_tb(error.__traceback__)
        if each[0].f_globals.get("__name__") not in _HOOK_MODULES
    ]
    summary = traceback.TracebackException.from_exception(error, limit=-3)
    summary.stack = traceback.StackSummary.extract(iter(frames[-3:]))
    return "".join(summary.format()).rstrip()


def _is_excused(backend: Backend[Any], case: Case, error: Exception) -> bool:
    """Only what a backend leaves undeclared, or has no room for, is unsupported. Any other refusal is a failure."""
    if isinstance(error, UnsupportedError):
        return not case.unary_kinds <= backend.unary_kinds
    return isinstance(error, NotOfferedError) or (case.large and isinstance(error, MemoryError))


def _call_and_wait(operands: Operands, trail: Trail | None = None) -> bool:
    """Make the call and wait for it. Return whether the op called `to_numpy`."""
    backend, to_numpy, has_read_back = operands.backend, operands.backend.to_numpy, False

    def watched(src: Storage) -> Array:
        nonlocal has_read_back
        has_read_back = True
        return to_numpy(src)

    vars(backend)["to_numpy"] = watched
    try:
        hooks.with_hook(trail, operands.call) if trail else operands.call()
    finally:
        del vars(backend)["to_numpy"]
    backend.synchronize()
    return has_read_back


def _judge_call(backend: Backend[Any], case: Call, random: Random, trail: Trail) -> bool:
    """Raise `MismatchError` unless the call behaves; return whether it read anything back."""
    contents = draw(case, random)
    first = Operands(backend, case, contents)
    if case.raises:
        _judge_refusal(first, case.raises)
        return False
    expected, second, has_read_back = first.expected(), Operands(backend, case, contents, turn=1), False
    written = written_by(expected)
    for operands in (first, second):
        has_read_back |= _call_and_wait(operands, trail if operands is first else None)
        operands.read_back(written)
    for index, each in enumerate(expected):
        runs = first.placed[index], second.placed[index]
        dtype, got, again = runs[0].storage.dtype, runs[0].values, runs[1].values
        require_close(got, each, dtype, runs=runs)
        if case.literal and index == 0:
            literal = Expected(np.array(case.literal.values, each.values.dtype), case.literal.within)
            require_close(got, literal, dtype, "against the literal result: ")
        if not np.array_equal(bits(got)[written[index]], bits(again)[written[index]]):
            require_close(again, each, dtype, "in the second run, with other poison and longer storages: ", runs)
            require(not case.is_repeatable, "a second run gave other bits")
    return has_read_back


def _judge_refusal(operands: Operands, raises: type[Exception]) -> None:
    try:
        _call_and_wait(operands)
    except raises as error:
        require(isinstance(error, XnpyError), f"the {type(error).__name__} does not derive from XnpyError: {error}")
    else:
        raise MismatchError(f"no {raises.__name__} was raised")
    # A bad id raises once, and leaves dst unspecified. Any other refusal writes nothing.
    operands.backend.synchronize()
    operands.read_back(None if raises is IndexError else [])
