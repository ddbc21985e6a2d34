"""A convolution by the first of cuDNN's suggested engines that keeps the contract, through its graph interface.

Unlike the older interface, this one says how each engine rounds, and makes its choice once instead of in every call.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_void_p
from typing import Any, Final, TypeAlias

from xnpy.backends.cuda.cudnn.binding import CROSS_CORRELATION, DATA_TYPES, Object, RefusedError, call, strides_of
from xnpy.core.dtypes import DType, float32, float64
from xnpy.core.errors import DriverError
from xnpy.core.layout import Layout
from xnpy.core.plans import Conv, ConvTranspose

# The numbers are those of cudnn_graph.h. An attribute is its number, then cuDNN's and C's type for its elements.
Attribute: TypeAlias = tuple[Any, ...]
_HANDLE, _POINTER, _DESCRIPTOR = (0, c_void_p), (6, c_void_p), (15, c_void_p)
_INT64, _FLOAT, _DOUBLE = (3, c_int64), (4, c_float), (5, c_double)
_DATA_TYPE, _MODE, _HEURISTIC = (1, c_int), (7, c_int), (8, c_int)

_CONVOLUTION, _ENGINE, _CONFIGURATION, _HEURISTICS, _PLAN = range(1, 6)
_FORWARD, _BACKWARD, _GRAPH, _PACK, _TENSOR = 10, 12, 15, 16, 17
_SUGGESTIONS, _ITS_ENGINE, _WORKSPACE_BYTES = (202, *_DESCRIPTOR), (300, *_DESCRIPTOR), (402, *_INT64)
_NUMERICAL_NOTES: Final = (1303, 11, c_int)
_TENSOR_CORES, _NARROWS_INPUTS, _REDUCED_SUMS, _FFT, _NOT_REPEATABLE, _WINOGRAD = range(6)
_QUICK_GUESS, _FALLBACK = 3, 2
_IDS: Final = 1, 2, 3
"""Of dst, src and the weight."""
_ID_ARRAY, _ONE, _THREE = (c_int64 * 3)(*_IDS), c_int64(1), c_int64(3)
_Addresses: Final = c_void_p * 3
_PACKS_KEPT: Final = 32


class _Descriptor:
    """Finalized with its attributes, or left empty for cuDNN to fill. ctypes passes it as its pointer."""

    def __init__(self, kind: int, attributes: Mapping[Any, Sequence[Any]] | None = None) -> None:
        self._as_parameter_, self._parts, self._call = c_void_p(), attributes, call
        call("cudnnBackendCreateDescriptor", kind, byref(self._as_parameter_))
        for (name, kind, element), values in (attributes or {}).items():
            array = (element * len(values))(*(getattr(each, "_as_parameter_", each) for each in values))
            call("cudnnBackendSetAttribute", self, name, kind, c_int64(len(values)), array)
        if attributes:
            call("cudnnBackendFinalize", self)

    def __del__(self, suppress: Any = contextlib.suppress) -> None:
        with suppress(Exception):
            self._call("cudnnBackendDestroyDescriptor", self)

    def read(self, attribute: Attribute, room: int, into: Sequence["_Descriptor"] = ()) -> list[Any]:
        (name, kind, element), count = attribute, c_int64()
        array = (element * room)(*(each._as_parameter_ for each in into))
        call("cudnnBackendGetAttribute", self, name, kind, c_int64(room), byref(count), array)
        return list(into or array)[: count.value]


def _tensor(id: int, layout: Layout, dtype: DType, is_channels_last: bool) -> _Descriptor:
    alignment = 900, *_INT64
    kind = 901, *_DATA_TYPE
    extents = 902, *_INT64
    strides = 903, *_INT64
    name = 906, *_INT64
    steps = strides_of(layout, is_channels_last=is_channels_last)
    return _Descriptor(
        _TENSOR, {alignment: [16], kind: [DATA_TYPES[dtype]], extents: layout.shape, strides: steps, name: [id]}
    )


def _graph(handle: Object, plan: Conv | ConvTranspose, dtype: DType) -> _Descriptor:
    geometry = {(102, *_INT64): plan.dilation, (103, *_INT64): plan.stride, (106, *_INT64): [2]}
    geometry |= {(before_or_after, *_INT64): plan.padding for before_or_after in (104, 105)}
    arithmetic = {(100, *_DATA_TYPE): [DATA_TYPES[dtype.compute]], (101, *_MODE): [CROSS_CORRELATION]}
    convolution = _Descriptor(_CONVOLUTION, {**arithmetic, **geometry})
    dst, src, weight = (
        _tensor(id, each, dtype, not plan.dst.is_contiguous)
        for id, each in zip(_IDS, (plan.dst, plan.src, plan.weight), strict=True)
    )
    # A transposed convolution is a plain one's gradient, so its result stands where that one's input does.
    kind, first, images = (
        (_BACKWARD, 706, (dst, src)) if isinstance(plan, ConvTranspose) else (_FORWARD, 700, (src, dst))
    )
    number = _DOUBLE if dtype is float64 else _FLOAT
    operands = {(first + 2 + i, *_DESCRIPTOR): [each] for i, each in enumerate((convolution, weight, *images))}
    operation = _Descriptor(kind, {(first, *number): [1], (first + 1, *number): [0], **operands})
    return _Descriptor(_GRAPH, {(800, *_HANDLE): [handle], (801, *_DESCRIPTOR): [operation]})


def _suggestions(graph: _Descriptor) -> Iterator[tuple[_Descriptor, set[int]]]:
    """Configurations from the fastest on, each with its engine's numerical notes."""
    for mode in (_QUICK_GUESS, _FALLBACK):
        heuristics = _Descriptor(_HEURISTICS, {(200, *_HEURISTIC): [mode], (201, *_DESCRIPTOR): [graph]})
        for configuration in heuristics.read(_SUGGESTIONS, 48, [_Descriptor(_CONFIGURATION) for _ in range(48)]):
            (engine,) = configuration.read(_ITS_ENGINE, 1, [_Descriptor(_ENGINE)])
            yield configuration, set(engine.read(_NUMERICAL_NOTES, 16))


class Engine:
    def __init__(self, handle: Object, plan: Conv | ConvTranspose, dtype: DType, reduced: bool) -> None:
        self._graph, unwanted = _graph(handle, plan, dtype), {_NARROWS_INPUTS, _FFT, _NOT_REPEATABLE, _WINOGRAD}
        self._packs: dict[tuple[int, ...], _Descriptor] = {}
        if not reduced:
            unwanted |= {_REDUCED_SUMS, _TENSOR_CORES} if dtype is float32 else {_REDUCED_SUMS}
        # Without tensor cores, a transposed engine sums in its half-type result, and its notes do not say so.
        wanted = {_TENSOR_CORES} if dtype.is_half and isinstance(plan, ConvTranspose) else set()
        for configuration, notes in _suggestions(self._graph):
            if wanted <= notes and not notes & unwanted:
                with contextlib.suppress(DriverError):
                    self._plan = _Descriptor(_PLAN, {(400, *_HANDLE): [handle], (401, *_DESCRIPTOR): [configuration]})
                    self.workspace_bytes: int = self._plan.read(_WORKSPACE_BYTES, 1)[0]
                    return
        raise RefusedError("no engine fits")

    def run(self, handle: Object, dst: int, src: int, weight: int, workspace: int) -> None:
        # Describing the addresses takes five calls, and a model comes back to the same ones.
        addresses = dst, src, weight, workspace
        if not (pack := self._packs.get(addresses)):
            if len(self._packs) >= _PACKS_KEPT:
                del self._packs[next(iter(self._packs))]
            pack = _Descriptor(_PACK)
            call("cudnnBackendSetAttribute", pack, 1000, _INT64[0], _THREE, _ID_ARRAY)
            call("cudnnBackendSetAttribute", pack, 1001, _POINTER[0], _THREE, _Addresses(dst, src, weight))
            call("cudnnBackendSetAttribute", pack, 1003, _POINTER[0], _ONE, byref(c_void_p(workspace)))
            call("cudnnBackendFinalize", pack)
            self._packs[addresses] = pack
        call("cudnnBackendExecute", handle, self._plan, pack)
