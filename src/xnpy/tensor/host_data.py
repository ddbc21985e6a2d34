"""From lists, numbers and arrays to a NumPy array of the right dtype, without changing an integer on the way."""

import collections
import itertools
from typing import Any, Final

import numpy as np

from xnpy.core import host
from xnpy.core.dtypes import Array, DType, bool_, float32, int64
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.scalars import as_element

_LISTS: Final = (list, tuple, range, collections.deque)
_INTEGERS: Final = (int, np.integer, np.bool_)
_PLAIN: Final = frozenset({bool, int, float, np.ndarray})


def _is_python_data(data: Any) -> bool:
    """Whether the first number is Python's. NumPy's numbers and arrays bring their own dtype."""
    while isinstance(data, list | tuple | range) and data:
        data = data[0]
    return isinstance(data, list | tuple | range) or type(data) in (bool, int, float)


def _types_within(data: Any, rank: int) -> set[type]:
    """The types of the numbers and arrays in nested lists."""
    found: set[type] = set()
    level = data
    for _ in range(rank):
        if (types := set(map(type, level))) <= _PLAIN:
            return found | types
        found |= (leaves := {each for each in types if not issubclass(each, _LISTS)})
        if leaves == types:
            break
        lists = [each for each in level if isinstance(each, _LISTS)] if leaves else level
        level = lists[0] if len(lists) == 1 else list(itertools.chain.from_iterable(lists))
    return found


def _check_range(integers: Array, dtype: DType) -> None:
    for extreme in (integers.min(), integers.max()) if integers.size else ():
        as_element("asarray", "obj", int(extreme), dtype)


def _with_exact_integers(data: Any, rounded: Array, dtype: DType) -> Array:
    """NumPy rounds integers to float64 beside a float, or if no integer dtype of its own holds them all."""
    numbers = np.array(data, dtype=object)
    is_integer = np.vectorize(lambda each: isinstance(each, _INTEGERS), otypes=[bool])(numbers)
    integers = np.array([int(each) for each in numbers[is_integer]], dtype=object)
    _check_range(integers, dtype)
    result = host.cast(rounded, dtype)
    result[is_integer] = integers
    return result


def host_array(data: Any, dtype: DType | None) -> Array:
    try:
        array: Array = np.asanyarray(data)
    except ValueError as error:
        raise ArgumentError(needs("asarray", "obj", "rectangular", f"data that NumPy refuses: {error}")) from None
    types = _types_within(data, array.ndim) if isinstance(data, _LISTS) else {type(data)}
    if type(array) is not np.ndarray or not types <= _PLAIN:
        for each in (*types, type(array)):
            host.refuse_masked("asarray", each)
        array = np.asarray(array)
    kind, integer_types = array.dtype.kind, {each for each in types if issubclass(each, _INTEGERS)}
    if kind not in "biuf" and array.dtype.name != "bfloat16":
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
