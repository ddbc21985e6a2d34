"""`x[key]`, to read and to write, with NumPy's indexing by tensors, lists and masks."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from xnpy.core import host
from xnpy.core.dtypes import INTEGERS, bool_, int64, uint64
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.layout import Layout, broadcast_argument, overlaps_itself
from xnpy.core.programs import formulas
from xnpy.core.scalars import INT64_MAX
from xnpy.core.storage import S, spans_meet
from xnpy.tensor import arguments, lookups, subscripts
from xnpy.tensor.casts import astype
from xnpy.tensor.composed import evaluate
from xnpy.tensor.creation import asarray, table
from xnpy.tensor.elementwise import minimum
from xnpy.tensor.indexing import apart, scatter_set, take
from xnpy.tensor.kept_tables import kept_tables
from xnpy.tensor.lookups import Index, Lookup, Selection
from xnpy.tensor.manipulation import reshape
from xnpy.tensor.operands import Operand, constant
from xnpy.tensor.promotion import fitted
from xnpy.tensor.searching import true_positions, unravelled
from xnpy.tensor.subscripts import Part
from xnpy.tensor.tensor import Tensor, wrap, write

_OP: Final = "indexing"
_BASIC: Final = frozenset({int, slice, type(None), type(...)})
_INDEX_DTYPES: Final = INTEGERS | {bool_}


def _is_array(part: object) -> bool:
    if isinstance(part, np.ndarray):
        return part.ndim > 0 or part.dtype.kind == "b"
    # Another library's vector of one id may pass for an integer.
    return isinstance(part, Tensor | list | tuple | range) or getattr(part, "ndim", 0) > 0


def _basic_layout(x: Tensor[S], parts: tuple[Any, ...]) -> Layout | None:
    if not _BASIC.issuperset(map(type, parts)) and any(map(_is_array, parts)):
        return None
    return subscripts.select(x.layout, *map(subscripts.as_part, parts))


def _checked(x: Tensor[S], part: Any) -> Any:
    """An index that is checked: a tensor as it is, and host data as a NumPy array."""
    if isinstance(part, Tensor):
        arguments.beside(_OP, "an index", part, x, _INDEX_DTYPES)
        return part
    host.refuse_masked(_OP, type(part))
    try:
        array = np.asarray(part)
    except ValueError:
        raise ArgumentError(needs(_OP, "a list", "rectangular", "a ragged one")) from None
    if array.size and array.dtype.kind not in "biu":
        raise DTypeError(needs(_OP, "a list or an array", "of integers or bools", array.dtype))
    return array if array.dtype.kind in "biu" else array.astype(np.int64)


def _selection(x: Tensor[S], parts: tuple[Any, ...]) -> tuple[Selection, list[tuple[Any, bool]]]:
    """What the key selects, and each index with whether it came as Python's numbers, which a recording may keep."""
    outline, indices = list[Part | Index](), []
    for part in parts:
        if _is_array(part):
            indices.append((index := _checked(x, part), isinstance(part, list | tuple | range)))
            is_mask = index.storage.dtype is bool_ if type(index) is Tensor else index.dtype.kind == "b"
            outline.append(Index(index.shape, is_mask))
        else:
            outline.append(subscripts.as_part(part))
    return lookups.selection(x.layout, *outline), indices


def _ids(x: Tensor[S], selection: Selection, indices: list[tuple[Any, bool]]) -> list[Tensor[S]]:
    """A tensor of ids for each indexed axis. A mask becomes the positions of its trues."""
    found: list[Tensor[S]] = []
    for (index, is_plain), extents in zip(indices, selection.extents, strict=True):
        if type(index) is Tensor:
            found += unravelled(true_positions(index), extents) if index.storage.dtype is bool_ else (index,)
            continue
        by_axis = np.nonzero(index.reshape(extents)) if index.dtype.kind == "b" else (index,)
        checked = (host.checked_ids(_OP, *each) for each in zip(by_axis, extents, strict=True))
        found += [table(each, x.device) if is_plain else asarray(each, device=x.device) for each in checked]
    return found


def _counting(length: int) -> tuple[Any]:
    return (np.arange(length, dtype=np.int64),)


def _lookup(x: Tensor[S], selection: Selection, ids: list[Tensor[S]]) -> tuple[Lookup, Tensor[S]]:
    """The one lookup that serves all the indexed axes, and the ids for its table."""
    lookup = lookups.lookup(selection.view, selection.place, *[each.layout.shape for each in ids])
    if not lookup.terms:
        return lookup, ids[0]
    operands: list[Any] = [lookup.first, lookup.table.shape[lookup.axis]]
    for number, shape, extent, step in lookup.terms:
        each = kept_tables(x.storage.owner, _counting, extent)[0] if number is None else ids[number]
        if each.storage.dtype is not int64:
            each = astype(minimum(each, INT64_MAX) if each.dtype is uint64 else each, int64)
        operands += each if each.layout.shape == shape else reshape(each, shape), extent, step
    return lookup, evaluate(_OP, formulas.position, *operands)


def get_item(x: Tensor[S], key: Any) -> Tensor[S]:
    if type(key) is Tensor and key.storage.dtype is not bool_ and x.layout.shape:
        return take(x, _checked(x, key), axis=0)
    parts = key if type(key) is tuple else (key,)
    if layout := _basic_layout(x, parts):
        return wrap(x.storage, layout)
    selection, indices = _selection(x, parts)
    lookup, ids = _lookup(x, selection, _ids(x, selection, indices))
    return wrap(take(wrap(x.storage, lookup.table), ids, axis=lookup.axis).storage, lookup.picked)


def _assignable(x: Tensor[S], value: Operand[S], rank: int) -> Tensor[S]:
    """The value in x's dtype, without the leading axes of length 1 that it has beyond `rank`."""
    op = "assignment"
    src = fitted(op, "the value", value, x) if isinstance(value, Tensor) else constant(op, value, x)
    while src.ndim > rank and src.shape[0] == 1:
        src = src[0]
    return src


def assign(x: Tensor[S], value: Operand[S]) -> Tensor[S]:
    """`x[...] = value`. It returns x, as an in-place operator must."""
    op, src = "assignment", _assignable(x, value, x.ndim)
    # Python runs `x[key] += y` as an update of the view, and then assigns that view to itself. That needs no copy.
    if src.storage is x.storage and src.layout == x.layout and not x.storage.readonly:
        return x
    layout = broadcast_argument(op, "the value", src.layout, x.layout.shape)
    if spans_meet(x.storage, x.layout.start, x.layout.stop, src.storage, layout.start, layout.stop):
        return assign(x, src.copy())
    write(x, wrap(src.storage, layout))
    return x


def _fill_masked(x: Tensor[S], place: int, mask: Tensor[S], value: Tensor[S]) -> bool:
    """Write a value that is the same for all that a mask selects, which needs no read-back. False for any other."""
    mask = mask if mask.ndim else mask[None]
    trailing = x.ndim - place - mask.ndim
    if (cut := value.ndim - trailing) > 0:
        if value.shape[cut - 1] != 1:
            return False
        value = reshape(value, (*value.shape[: cut - 1], *[1] * mask.ndim, *value.shape[cut:]))
    mask, value = apart(mask[..., *[None] * trailing], x), apart(value, x)
    layouts = {"condition_layout": mask.layout.broadcast_to(x.shape), "dst_layout": x.layout, "false_layout": x.layout}
    layouts["true_layout"] = broadcast_argument("assignment", "the value", value.layout, x.shape)
    x.device.where(x.storage, mask.storage, value.storage, x.storage, **layouts)
    return True


def set_item(x: Tensor[S], key: Any, value: Tensor[S] | float) -> None:
    parts = key if type(key) is tuple else (key,)
    if layout := _basic_layout(x, parts):
        assign(wrap(x.storage, layout), value)
        return
    (selection, indices), src = _selection(x, parts), _assignable(x, value, 0)
    if overlaps_itself(selection.view):
        raise ArgumentError(needs("assignment", "the target", "a view that repeats no element", selection.view))
    (first, _), *others = indices
    is_one_mask = not others and type(first) is Tensor and first.storage.dtype is bool_
    if is_one_mask and _fill_masked(wrap(x.storage, selection.unmerged), selection.place, first, src):
        return
    lookup, ids = _lookup(x, selection, _ids(x, selection, indices))
    (shape, axis), count = (lookup.table.shape, lookup.axis), ids.layout.size
    src = wrap(src.storage, broadcast_argument("assignment", "the value", src.layout, lookup.picked.shape))
    src = reshape(src, (*shape[:axis], count, *shape[axis + 1 :]))
    scatter_set(wrap(x.storage, lookup.table), reshape(ids, (count, *[1] * (len(shape) - 1 - axis))), src, axis=axis)
