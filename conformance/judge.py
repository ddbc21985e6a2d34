"""Run one case on a backend and judge it."""

import dataclasses
import functools
import time
import traceback
import warnings
import zlib
from typing import Any, Final

import numpy as np

from xnpy.conformance.case import Buffer, Call, Case, Foreign, MismatchError, Scenario, Within, require
from xnpy.conformance.data import Random
from xnpy.conformance.reference import DTYPES_WANTED, REFERENCE
from xnpy.conformance.result import Outcome, Result, result_of
from xnpy.conformance.tolerance import Expected, narrow, widen, worst_mismatch
from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.definition import signatures
from xnpy.core.dtypes import FLOAT8S, Array, DType, bool_, describe
from xnpy.core.errors import HostFallbackWarning, UnsupportedError, XnpyError
from xnpy.core.rules import OPS
from xnpy.core.storage import Storage

GUARD: Final = 256
"""The elements on each side of every buffer that must come back untouched."""

_SPARE: Final = 37


def run_case(backend: Backend[Any] | str, case: Case, *, seed: int = 0) -> Result:
    """Run a case in this process. Whatever the backend raises becomes a failure."""
    backend = registry.backend(backend)
    lacking = tuple(case.dtypes - set(backend.dtypes))
    if lacking:
        return result_of(case, Outcome.UNSUPPORTED, f"the backend does not declare {describe(lacking)}")
    started, random = time.perf_counter(), np.random.default_rng([seed, zlib.crc32(case.id.encode())])
    result = result_of(case, Outcome.PASSED)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", HostFallbackWarning)
            if isinstance(case, Scenario):
                case.run(backend, case.dtype, random)
            else:
                result = dataclasses.replace(result, read_back=_judge_call(backend, case, random))
    except MismatchError as error:
        result = result_of(case, Outcome.FAILED, str(error))
    except Exception as error:
        if _is_excused(backend, case, error):
            result = result_of(case, Outcome.UNSUPPORTED, str(error))
        else:
            result = result_of(case, Outcome.FAILED, "".join(traceback.format_exception(error, limit=-3)).rstrip())
    if result.outcome is Outcome.FAILED:
        result = dataclasses.replace(result, detail=f"{case.describe()}\n{result.detail}")
    return dataclasses.replace(result, seconds=time.perf_counter() - started)


def _is_excused(backend: Backend[Any], case: Case, error: Exception) -> bool:
    """Only what a backend leaves undeclared, or has no room for, is unsupported. Any other refusal is a failure."""
    if isinstance(error, UnsupportedError) and isinstance(case, Call):
        return not case.unary_kinds <= backend.unary_kinds
    return case.large and isinstance(error, MemoryError)


def _poison(dtype: DType, count: int, turn: int) -> Array:
    """Two poisons, so that no right answer can be there by accident both times."""
    if dtype.is_float:
        return np.full(count, (np.nan, -320.0 if dtype in FLOAT8S else -59392.0)[turn], dtype.numpy)
    return np.full(count * dtype.itemsize, 1 - turn if dtype is bool_ else (0xA5, 0x5A)[turn], np.uint8).view(
        dtype.numpy
    )


class _Placed:
    """A buffer on the device, between its guard zones.

    In the second run its storage reaches into the far guard zone, since a storage may be longer than an op needs.
    """

    def __init__(self, backend: Backend[Any], buffer: Buffer, contents: Array | None, turn: int) -> None:
        self.backend, self.start = backend, GUARD + buffer.shift
        self.inside = slice(self.start, self.start + buffer.count)
        self.before = _poison(buffer.dtype, self.inside.stop + GUARD, turn)
        if contents is not None:
            self.before[self.inside] = contents
        self.whole = backend.from_numpy(self.before)
        self.storage: Storage = backend.slice(self.whole, offset=self.start, count=buffer.count + turn * _SPARE)
        self.storage.readonly = buffer.readonly

    @functools.cached_property
    def after(self) -> Array:
        return self.backend.to_numpy(self.whole)

    def require_unchanged(self, name: str, written: Array | slice) -> None:
        form, wanted = (self.after.dtype, self.after.shape), (self.before.dtype, self.before.shape)
        if form != wanted:
            raise MismatchError(f"{name}: to_numpy gave dtype and shape {form}, not {wanted}")
        changed = _bits(self.after) != _bits(self.before)
        changed[self.inside][written] = False
        if changed.any():
            position = int(changed.argmax()) - self.start
            inside = 0 <= position < self.inside.stop - self.start
            where = "that the op must leave alone" if inside else "outside the buffer, in its guard zone"
            raise MismatchError(f"{name}: element {position} changed, which is one {where}")


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


class _Run:
    """One of the two runs of a call."""

    def __init__(self, backend: Backend[Any], case: Call, contents: dict[int | str, Array | None], turn: int) -> None:
        self.backend, self.case = backend, case
        self.specs = case.by_key
        self.placed = {key: _Placed(backend, self.specs[key], data, turn) for key, data in contents.items()}
        self.read_back = False

    def _storage(self, key: int | str) -> object:
        spec = self.specs[key]
        if isinstance(spec, Within):
            base = self.placed[spec.argument].storage
            return self.backend.slice(base, offset=spec.offset, count=base.length - spec.offset)
        if isinstance(spec, Foreign):
            other = registry.backend("cpu" if self.backend.name == "numpy" else "numpy")
            return other.alloc_uninit(spec.dtype, count=spec.count)
        return self.placed[key].storage if key in self.placed else spec

    def _values(self, key: int | str) -> object:
        spec = self.specs[key]
        key, offset = (spec.argument, spec.offset) if isinstance(spec, Within) else (key, 0)
        if key not in self.placed:
            return spec
        values = widen(self.placed[key].before[self.placed[key].inside][offset:])
        signature = signatures[self.case.op]
        name = key if isinstance(key, str) else signature.rest or signature.names[key]
        # Ids and positions are added to int64 offsets, and NumPy would make floats of uint64 ones.
        return values.astype(np.int64) if name == OPS[self.case.op].checks_on_device else values

    def expected(self) -> tuple[Expected, ...]:
        arguments = [self._values(index) for index in range(len(self.case.arguments))]
        options = {name: self._values(name) for name in self.case.options}
        options |= {name: self.placed[i].storage.dtype for name, i in DTYPES_WANTED.get(self.case.op, {}).items()}
        expected = REFERENCE[self.case.op](self.placed[0].storage.dtype, *arguments, **options)
        return expected if isinstance(expected, tuple) else (expected,)

    def call(self) -> None:
        arguments = [self._storage(index) for index in range(len(self.case.arguments))]
        options = {name: self._storage(name) for name in self.case.options}
        to_numpy = self.backend.to_numpy

        def watched(src: Storage) -> Array:
            self.read_back = True
            return to_numpy(src)

        vars(self.backend)["to_numpy"] = watched
        try:
            returned = getattr(self.backend, self.case.op)(*arguments, **options)
        finally:
            del vars(self.backend)["to_numpy"]
        self.backend.synchronize()
        require(returned is None, f"the op returned {returned!r}, not None")

    def require_unchanged(self, written: dict[int | str, Array | slice]) -> None:
        for key, placed in self.placed.items():
            placed.require_unchanged(f"argument {key}", written.get(key, slice(0)))


def _judge_call(backend: Backend[Any], case: Call, random: Random) -> bool:
    """Raise `MismatchError` unless the call behaves; return whether it read anything back."""
    contents: dict[int | str, Array | None] = {}
    for key, spec in case.by_key.items():
        if isinstance(spec, Buffer):
            drawn = spec.data.draw(random, spec.dtype, spec.count) if spec.data else None
            contents[key] = None if drawn is None else narrow(drawn, spec.dtype)
    first = _Run(backend, case, contents, 0)
    if case.raises:
        _judge_refusal(first, case.raises)
        return False
    expected = first.expected()
    written: dict[int | str, Array | slice] = {
        index: slice(each.values.size) if each.positions is None else each.positions
        for index, each in enumerate(expected)
    }
    second = _Run(backend, case, contents, 1)
    for run in (first, second):
        run.call()
        run.require_unchanged(written)
    for index, each in enumerate(expected):
        dtype = first.placed[index].storage.dtype
        got, again = (run.placed[index].after[run.placed[index].inside] for run in (first, second))
        _require_close(got, each, dtype, "")
        if case.literal and index == 0:
            literal = Expected(np.array(case.literal.values, each.values.dtype), case.literal.within)
            _require_close(got, literal, dtype, "against the literal result: ")
        if not np.array_equal(_bits(got)[written[index]], _bits(again)[written[index]]):
            _require_close(again, each, dtype, "in the second run, with other poison and longer storages: ")
            adds_by_id = case.op in ("scatter_add", "index_add") or case.options.get("add") is True
            require(dtype.is_float and adds_by_id, "a second run gave other bits")
    return first.read_back


def _require_close(got: Array, expected: Expected, dtype: DType, context: str) -> None:
    mismatch = worst_mismatch(got, expected, dtype)
    require(mismatch is None, f"{context}{mismatch}")


def _judge_refusal(run: _Run, raises: type[Exception]) -> None:
    try:
        run.call()
    except raises as error:
        require(isinstance(error, XnpyError), f"the {type(error).__name__} does not derive from XnpyError: {error}")
    else:
        raise MismatchError(f"no {raises.__name__} was raised")
    # A bad id raises once, and leaves dst unspecified. Any other refusal writes nothing.
    run.backend.synchronize()
    spoilt = range(OPS[run.case.op].written(run.case.options) if raises is IndexError else 0)
    run.require_unchanged(dict.fromkeys(spoilt, slice(None)))
