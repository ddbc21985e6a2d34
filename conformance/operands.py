"""A call's buffers on the device, with a copy on the host of what each should hold."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

from xnpy.conformance.case import Buffer, Call, Foreign, MismatchError, Same, Within, require
from xnpy.conformance.data import Random
from xnpy.conformance.reference import DTYPES_WANTED, REFERENCE
from xnpy.conformance.tolerance import Expected, narrow, widen, worst_mismatch
from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.definition import signatures
from xnpy.core.dtypes import FLOAT8S, Array, DType, bool_
from xnpy.core.rules import OPS
from xnpy.core.storage import Storage

GUARD: Final = 256
"""The elements on each side of a buffer that must come back untouched."""

SPARE: Final = 37
"""In a call's second run, turn 1, each storage is this many elements longer than the op needs."""

_UNSIGNED: Final = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

Key: TypeAlias = int | str
"""An argument's position, or an option's name."""
Contents: TypeAlias = dict[Key, Array | None]
"""The values of each buffer, or None for one that starts out poisoned."""


def draw(case: Call, random: Random, keys: Collection[Key] | None = None) -> Contents:
    """Draw values for the buffers in `keys`, or for all of the call's buffers."""
    return {
        key: narrow(spec.data.draw(random, spec.dtype, spec.count), spec.dtype) if spec.data else None
        for key, spec in case.by_key.items()
        if isinstance(spec, Buffer) and (keys is None or key in keys)
    }


@functools.cache
def _poison_bits(dtype: DType, turn: int) -> Array:
    """Each turn has its own poison, so that an unwritten element cannot be right by accident in both."""
    if dtype.is_float:
        return bits(np.array((np.nan, -320.0 if dtype in FLOAT8S else -59392.0)[turn], dtype.numpy))
    return np.full(dtype.itemsize, 1 - turn if dtype is bool_ else (0xA5, 0x5A)[turn], np.uint8).view(
        _UNSIGNED[dtype.itemsize]
    )


def poison(dtype: DType, count: int, turn: int = 0) -> Array:
    filled = np.empty(count, dtype.numpy)
    bits(filled)[:] = _poison_bits(dtype, turn)
    return filled


def bits(array: Array) -> Array:
    return array.view(_UNSIGNED[array.itemsize])


def require_close(
    got: Array, expected: Expected, dtype: DType, context: str = "", runs: Sequence["Placed"] = ()
) -> None:
    """`runs` are the destination in each run of the call. An element counts as poison if it is so in all of them."""
    if worst_mismatch(got, expected, dtype):
        # In a single run, one byte is too often the poison by chance.
        is_telling = len(runs) * dtype.itemsize > 1
        is_poison = np.all([each.is_poison for each in runs], axis=0) if is_telling else None
        raise MismatchError(f"{context}{worst_mismatch(got, expected, dtype, is_poison)}")


class Placed:
    """A buffer on the device. It lies between guard zones, or if `is_bare` is a whole allocation."""

    def __init__(self, backend: Backend[Any], buffer: Buffer, contents: Array | None, turn: int, is_bare: bool) -> None:
        guard, spare = (0, 0) if is_bare else (GUARD, turn * SPARE)
        self._backend, self._turn, self.start = backend, turn, guard + buffer.shift
        self.inside = slice(self.start, self.start + buffer.count)
        self.known = poison(buffer.dtype, self.inside.stop + guard, turn)
        """What the whole allocation holds."""
        if contents is not None:
            self.known[self.inside] = contents
        self.whole: Storage = backend.from_numpy(self.known)
        self.storage = self.whole
        if self.start or not is_bare:
            self.storage = backend.slice(self.whole, offset=self.start, count=buffer.count + spare)
        self.storage.readonly = buffer.readonly

    @property
    def values(self) -> Array:
        return self.known[self.inside]

    @property
    def is_poison(self) -> Array:
        return np.asarray(bits(self.values) == _poison_bits(self.storage.dtype, self._turn))

    def read_back(self, name: str, written: Array | slice) -> None:
        """Update `known` from the device. Only the `written` elements may have changed."""
        before, self.known = self.known, self._backend.to_numpy(self.whole)
        form, wanted = (self.known.dtype, self.known.shape), (before.dtype, before.shape)
        if form != wanted:
            raise MismatchError(f"{name}: to_numpy gave dtype and shape {form}, not {wanted}")
        changed = bits(self.known) != bits(before)
        changed[self.inside][written] = False
        if changed.any():
            position = int(changed.argmax()) - self.start
            inside = 0 <= position < self.inside.stop - self.start
            where = "that the op must leave alone" if inside else "outside the buffer, in its guard zone"
            raise MismatchError(f"{name}: element {position} changed, which is one {where}")


@contextlib.contextmanager
def _complaining(when: str) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        raise MismatchError(f"{when}: {error}") from None


def written_by(expected: tuple[Expected, ...]) -> list[Array | slice]:
    return [slice(each.values.size) if each.positions is None else each.positions for each in expected]


class Operands:
    """The buffers of one call, which may be made many times. Turns 0 and 1 differ in poison and spare length."""

    def __init__(
        self, backend: Backend[Any], case: Call, contents: Contents, turn: int = 0, *, is_bare: bool = False
    ) -> None:
        self.backend, self.case, self._specs = backend, case, case.by_key
        self.placed = {key: Placed(backend, self._specs[key], each, turn, is_bare) for key, each in contents.items()}

    def _on_device(self, key: Key, spec: object) -> object:
        if isinstance(spec, Within):
            base = self.placed[spec.argument].storage
            if isinstance(spec, Same):
                return base
            return self.backend.slice(base, offset=spec.offset, count=base.length - spec.offset)
        if isinstance(spec, Foreign):
            other = registry.backend("cpu" if self.backend.name == "numpy" else "numpy")
            return other.alloc_uninit(spec.dtype, count=spec.count)
        return self.placed[key].storage if isinstance(spec, Buffer) else spec

    def _on_host(self, key: Key, spec: object) -> object:
        if not isinstance(spec, Buffer | Within):
            return spec
        holder, offset = (spec.argument, spec.offset) if isinstance(spec, Within) else (key, 0)
        values, signature = widen(self.placed[holder].values[offset:]), signatures[self.case.op]
        name = key if isinstance(key, str) else signature.rest or signature.names[key]
        is_checked = name in OPS[self.case.op].checks_on_device
        # Ids and positions are added to int64 offsets, and NumPy would make floats of uint64 ones.
        return values.astype(np.int64) if is_checked and values.dtype.kind == "u" else values

    @functools.cached_property
    def arguments(self) -> list[Any]:
        return [self._on_device(index, spec) for index, spec in enumerate(self.case.arguments)]

    def forget_arguments(self) -> None:
        """Drop the cached `arguments`, so that the next call uses the buffers that are then in `placed`."""
        vars(self).pop("arguments", None)

    def expected(self, options: Mapping[str, Any] | None = None) -> tuple[Expected, ...]:
        """What each destination should get, from what the buffers hold now. `options` replace the case's."""
        arguments = [self._on_host(index, spec) for index, spec in enumerate(self.case.arguments)]
        keywords = {name: self._on_host(name, spec) for name, spec in (options or self.case.options).items()}
        keywords |= {name: self.arguments[i].dtype for name, i in DTYPES_WANTED.get(self.case.op, {}).items()}
        expected = REFERENCE[self.case.op](self.placed[0].storage.dtype, *arguments, **keywords)
        return expected if isinstance(expected, tuple) else (expected,)

    def call(self, device: Backend[Any] | None = None, options: Mapping[str, Any] | None = None) -> None:
        """Queue the op, on the backend that holds the buffers unless another instance is given."""
        keywords = {name: self._on_device(name, spec) for name, spec in (options or self.case.options).items()}
        returned = getattr(device or self.backend, self.case.op)(*self.arguments, **keywords)
        require(returned is None, f"the op returned {returned!r}, not None")

    def read_back(self, written: list[Array | slice] | None = None) -> None:
        """Read every buffer back. Only the `written` elements of each destination may differ, by default all."""
        parts = [slice(None)] * self.case.writes if written is None else written
        allowed = dict[Key, Array | slice](enumerate(parts))
        for key, placed in self.placed.items():
            placed.read_back(f"argument {key}", allowed.get(key, slice(0)))

    def check(
        self, when: str, run: Callable[[], object] | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Expected, ...]:
        """Make the call, or `run` what stands for it, and judge the results. A complaint begins with `when`."""
        expected = self.expected(options)
        run() if run else self.call(options=options)
        with _complaining(when):
            self.read_back(written_by(expected))
            for index, each in enumerate(expected):
                placed = self.placed[index]
                require_close(placed.values, each, placed.storage.dtype, runs=[placed])
        return expected

    def check_untouched(self, complaint: str) -> None:
        with _complaining(complaint):
            self.read_back([])
