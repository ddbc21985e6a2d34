"""From lists, numbers and arrays to a NumPy array of the right dtype, without changing an integer on the way."""

import array as array_module
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from xnpy.core import host
from xnpy.core.dtypes import Array, DType, bool_, float32, int64
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.scalars import as_element, as_float

_INTEGERS: Final = (int, np.integer, np.bool_)
_BUFFERS: Final = (str, bytes, bytearray, memoryview, array_module.array)
_PYTHON_NUMBERS: Final = frozenset({bool, int, float})


def _is_python_data(data: Any) -> bool:
    """Whether the first number is Python's. NumPy's numbers and arrays bring their own dtype."""
    while isinstance(data, list | tuple | range) and data:
        data = data[0]
    return isinstance(data, list | tuple | range) or type(data) in (bool, int, float)


def _is_list(cls: type) -> bool:
    """Whether NumPy converts a `cls` entry by entry, as a list. A buffer or an array it takes whole, with its dtype."""
    return cls is list or (issubclass(cls, Sequence) and not issubclass(cls, _BUFFERS))


def _number_types(data: Any, rank: int) -> set[type]:
    """The types of the numbers in nested lists, and in the arrays among them."""
    found: set[type] = set()
    for _ in range(rank):
        if (types := set(map(type, data))) <= _PYTHON_NUMBERS:
            return found | types
        lists = set(filter(_is_list, types))
        found |= (numbers := {each for each in types if issubclass(each, int | float | np.generic)})
        for each in data if types - lists - numbers else ():
            if type(each) not in lists and type(each) not in numbers:
                host.refuse_masked("asarray", type(inner := np.asanyarray(each)))
                found.add(inner.dtype.type)
        data = list(itertools.chain.from_iterable(each for each in data if type(each) in lists))
    return found


def _check_range(integers: Array, dtype: DType) -> None:
    for extreme in (integers.min(), integers.max()) if integers.size else ():
        as_element("asarray", "obj", int(extreme), dtype)


def _with_exact_integers(data: Any, rounded: Array, dtype: DType) -> Array:
    """`rounded` as the integer `dtype`, with each integer taken again from `data`.

    NumPy has rounded them to float64, as it does if the data holds a float, or if no one integer dtype holds them all.
    """
    numbers = np.array(data, dtype=object)
    is_integer = np.vectorize(lambda each: isinstance(each, _INTEGERS), otypes=[bool])(numbers)
    integers = np.array([int(each) for each in numbers[is_integer]], dtype=object)
    _check_range(integers, dtype)
    result = host.cast(rounded, dtype)
    result[is_integer] = integers
    return result


def host_array(data: Any, dtype: DType | None) -> Array:
    """`asarray`'s data as a NumPy array of `dtype`, or of the dtype that it gets by default."""
    try:
        array: Array = np.asanyarray(data)
    except ValueError as error:
        raise ArgumentError(needs("asarray", "obj", "rectangular", f"data that NumPy refuses: {error}")) from None
    if type(array) is not np.ndarray:
        host.refuse_masked("asarray", type(array))
        array = np.asarray(array)
    types = _number_types(data, array.ndim) if data is not array and _is_list(type(data)) else {type(data)}
    if array.dtype.kind == "O" and types <= _PYTHON_NUMBERS and (dtype.is_float if dtype else float in types):
        # NumPy keeps integers past 64 bits as objects. The result is to be floats, which can hold them.
        array = np.vectorize(functools.partial(as_float, "asarray", "obj"), otypes=[np.float64])(array)
    kind, integer_types = array.dtype.kind, {each for each in types if issubclass(each, _INTEGERS)}
    if kind not in "biuf" and array.dtype.name not in DType.__members__:
        raise DTypeError(needs("asarray", "obj", "real numbers within 64 bits", f"data of NumPy dtype {array.dtype}"))
    if dtype is None and kind == "f" and types and types == integer_types:
        dtype = int64
    elif dtype is None and _is_python_data(data):
        dtype = {"b": bool_, "f": float32}.get(kind, int64)
    if dtype is None or array.dtype == dtype.numpy:
        return array
    if integer_types and not dtype.is_float and dtype is not bool_:
        if kind == "f":
            return _with_exact_integers(data, array, dtype)
        _check_range(array, dtype)
    return host.cast(array, dtype)
