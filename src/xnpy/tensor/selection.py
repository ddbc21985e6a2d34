"""NumPy's indexing by tensors, lists and masks.

The key's other parts make a view. The ids then become those of one axis of a table, for one lookup or scatter.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Final, Generic, NamedTuple

import numpy as np

from xnpy.core import host
from xnpy.core.dtypes import INTEGERS, bool_, int64, uint64
from xnpy.core.errors import ArgumentError, DTypeError, IndexRangeError, needs
from xnpy.core.layout import CACHE_SIZE, Layout, Shape, broadcast_argument, broadcast_shapes, dense, overlaps_itself
from xnpy.core.programs import formulas
from xnpy.core.scalars import INT64_MAX
from xnpy.core.storage import S
from xnpy.tensor import arguments, subscripts
from xnpy.tensor.casts import astype
from xnpy.tensor.composed import evaluate
from xnpy.tensor.creation import arange, asarray, table
from xnpy.tensor.elementwise import assign, assignable, minimum
from xnpy.tensor.indexing import apart, scatter_set, take
from xnpy.tensor.manipulation import reshape
from xnpy.tensor.searching import true_positions, unravelled
from xnpy.tensor.tensor import Tensor, wrap

_OP: Final = "indexing"
_BASIC: Final = frozenset({int, slice, type(None), type(...)})


def _is_array(part: object) -> bool:
    if isinstance(part, np.ndarray):
        return part.ndim > 0 or part.dtype.kind == "b"
    return isinstance(part, Tensor | list | tuple | range)


def _is_basic(key: Any) -> bool:
    if type(key) is not tuple:
        return type(key) in _BASIC or not _is_array(key)
    return _BASIC.issuperset(map(type, key)) or not any(map(_is_array, key))


def _is_mask(index: Any) -> bool:
    return index.dtype is bool_ if isinstance(index, Tensor) else index.dtype.kind == "b"


def _checked(x: Tensor[S], part: Any) -> Any:
    """A tensor, or an array for host data."""
    if isinstance(part, Tensor):
        arguments.beside(_OP, "an index", part, x, INTEGERS | {bool_})
        return part
    host.refuse_masked(_OP, type(part))
    try:
        array = np.asarray(part)
    except ValueError:
        raise ArgumentError(needs(_OP, "a list", "rectangular", "a ragged one")) from None
    if array.size and array.dtype.kind not in "biu":
        raise DTypeError(needs(_OP, "a list or an array", "of integers or bools", array.dtype))
    return array if array.dtype.kind in "biu" else array.astype(np.int64)


class _Index(NamedTuple):
    values: Any
    """A tensor or a host array."""
    is_plain: bool
    """Whether it was given as Python's numbers, so that a recording may keep it."""


class _View(NamedTuple, Generic[S]):
    """What the basic parts of a key select. The axes of the indices lie together, from `place` on."""

    tensor: Tensor[S]
    place: int
    indices: list[_Index]


def _view(x: Tensor[S], key: Any) -> _View[S]:
    parts = key if type(key) is tuple else (key,)
    indices = {
        i: _Index(_checked(x, part), not isinstance(part, np.ndarray))
        for i, part in enumerate(parts)
        if _is_array(part)
    }
    basic: list[Any] = []
    is_indexed: list[bool | None] = []
    for i, part in enumerate(parts):
        if i in indices:
            # A mask of rank 0 indexes a new axis.
            values = indices[i].values
            added: list[slice | None] = ([slice(None)] * values.ndim or [None]) if _is_mask(values) else [slice(None)]
            basic += added
            is_indexed += [True] * len(added)
        else:
            basic.append(part)
            is_indexed += [None] if part is ... else [False] if part is None or type(part) is slice else []
    layout = subscripts.select(x.layout, tuple(basic))
    at = is_indexed.index(None) if None in is_indexed else len(is_indexed)
    is_indexed[at : at + 1] = [False] * (len(layout.shape) - len(is_indexed) + (None in is_indexed))
    indexed, others = ([axis for axis, each in enumerate(is_indexed) if each is side] for side in (True, False))
    # As in NumPy, integers count as indices here, and those that do not stand together go first.
    places = [i for i, part in enumerate(parts) if not (part is None or part is ... or type(part) is slice)]
    place = indexed[0] if places[-1] - places[0] < len(places) else 0
    layout = layout.permute([*others[:place], *indexed, *others[place:]])
    return _View(wrap(x.storage, layout), place, list(indices.values()))


def _mask_shape(view: Layout, axis: int, mask: Any) -> Shape:
    shape: Shape = mask.shape or (1,)
    if shape != (wanted := view.shape[axis : axis + len(shape)]):
        raise IndexRangeError(needs(_OP, "a mask", f"of shape {wanted}", mask.shape))
    return shape


def _ids(view: _View[S]) -> tuple[Layout, list[Tensor[S]]]:
    """The view's layout, in which a mask's axes may have merged, and the ids for each indexed axis."""
    layout, device, found = view.tensor.layout, view.tensor.device, list[Tensor[S]]()
    for values, is_plain in view.indices:
        axis, ids = view.place + len(found), [values]
        if _is_mask(values):
            shape = _mask_shape(layout, axis, values)
            if not isinstance(values, Tensor):
                ids = list(np.nonzero(np.atleast_1d(values)))
            elif merged := layout.reshape((*layout.shape[:axis], math.prod(shape), *layout.shape[axis + len(shape) :])):
                layout, ids = merged, [true_positions(values)]
            else:
                ids = list(unravelled(true_positions(values), shape))
        for extent, each in zip(layout.shape[axis:], ids, strict=False):
            if not isinstance(each, Tensor):
                each = host.checked_ids(_OP, each, extent)
                each = table(each, device) if is_plain else asarray(each, device=device)
            found.append(each)
    return layout, found


class _Route(NamedTuple):
    table: Layout
    axis: int
    first: int
    """The table's id for the view's first element."""
    steps: dict[int, int]
    """For each axis of the view that the table's ids cover, how far an entry moves them."""


@functools.lru_cache(maxsize=CACHE_SIZE)
def _route(view: Layout, place: int, count: int) -> _Route:
    shape, strides, rank, after = view.shape, view.strides, len(view.shape), place + count
    if merged := view.reshape((*shape[:place], math.prod(shape[place:after]), *shape[after:])):
        return _Route(merged, place, 0, {axis: math.prod(shape[axis + 1 : after]) for axis in range(place, after)})

    def are_rows(cut: int) -> bool:
        row = Layout(shape[cut:], strides[cut:])
        return row.is_contiguous and not any(strides[axis] % row.size for axis in range(cut) if shape[axis] > 1)

    # The table is then all the memory that the view spans, in the longest rows that the view takes whole.
    cut = next(cut for cut in range(after, rank + 1) if are_rows(cut))
    width = math.prod(shape[cut:])
    rows = Layout(((view.stop - view.start) // width, width), None, view.start)
    return _Route(rows, 0, (view.offset - view.start) // width, {axis: strides[axis] // width for axis in range(cut)})


class _Lookup(NamedTuple, Generic[S]):
    table: Tensor[S]
    ids: Tensor[S]
    axis: int
    shape: Shape
    """Of the elements that are picked."""


def _with_axes_after(x: Tensor[S], count: int) -> Tensor[S]:
    return reshape(x, (*x.shape, *[1] * count)) if count else x


def _as_int64(ids: Tensor[S]) -> Tensor[S]:
    return astype(minimum(ids, INT64_MAX) if ids.dtype is uint64 else ids, int64, copy=False)


def _lookup(view: _View[S]) -> _Lookup[S]:
    (layout, ids), place, storage = _ids(view), view.place, view.tensor.storage
    after = place + len(ids)
    try:
        together = broadcast_shapes(_OP, *(each.shape for each in ids))
    except ArgumentError as error:
        raise IndexRangeError(str(error)) from None
    shape = (*layout.shape[:place], *together, *layout.shape[after:])
    if len(ids) == 1:
        return _Lookup(wrap(storage, layout), ids[0], place, shape)
    rows, axis, first, steps = _route(layout, place, len(ids))
    last, operands = max(steps), list[Any]()
    for each, step in steps.items():
        if place <= each < after:
            positions = _with_axes_after(_as_int64(ids[each - place]), last + 1 - after)
        else:
            later = last - each if each >= after else place - 1 - each + len(together) + last + 1 - after
            positions = _with_axes_after(arange(layout.shape[each], device=storage.owner), later)
        operands += positions, layout.shape[each], step
    return _Lookup(
        wrap(storage, rows), evaluate(_OP, formulas.position, first, rows.shape[axis], *operands), axis, shape
    )


def get_item(x: Tensor[S], key: Any) -> Tensor[S]:
    if _is_basic(key):
        return wrap(x.storage, subscripts.select(x.layout, key))
    if type(key) is Tensor and key.storage.dtype is not bool_ and x.layout.shape:
        return take(x, _checked(x, key), axis=0)
    table, ids, axis, shape = _lookup(_view(x, key))
    return wrap(take(table, ids, axis=axis).storage, dense(shape))


def _fill_masked(view: _View[S], value: Tensor[S]) -> bool:
    """Write a value that is the same for all that a mask selects. It needs no count, and so no read-back."""
    (x, place, indices), mask = view, view.indices[0].values
    if len(indices) > 1 or not isinstance(mask, Tensor) or not _is_mask(mask):
        return False
    rank = len(_mask_shape(x.layout, place, mask))
    trailing = x.ndim - place - rank
    if value.ndim > trailing:
        if value.shape[-trailing - 1] != 1:
            return False
        cut = value.ndim - trailing
        value = reshape(value, (*value.shape[: cut - 1], *[1] * rank, *value.shape[cut:]))
    mask, value = apart(_with_axes_after(mask, trailing), x), apart(value, x)
    layouts = {"condition_layout": mask.layout.broadcast_to(x.shape), "dst_layout": x.layout, "false_layout": x.layout}
    layouts["true_layout"] = broadcast_argument("assignment", "the value", value.layout, x.shape)
    x.device.where(x.storage, mask.storage, value.storage, x.storage, **layouts)
    return True


def set_item(x: Tensor[S], key: Any, value: Tensor[S] | float) -> None:
    if _is_basic(key):
        assign(wrap(x.storage, subscripts.select(x.layout, key)), value)
        return
    view, src = _view(x, key), assignable(x, value, 0)
    if overlaps_itself(view.tensor.layout):
        raise ArgumentError(needs("assignment", "the target", "a view that repeats no element", view.tensor.layout))
    if _fill_masked(view, src):
        return
    table, ids, axis, shape = _lookup(view)
    src = wrap(src.storage, broadcast_argument("assignment", "the value", src.layout, shape))
    src = reshape(src, (*table.shape[:axis], ids.size, *table.shape[axis + 1 :]))
    scatter_set(table, reshape(ids, (ids.size, *[1] * (table.ndim - 1 - axis))), src, axis=axis)
