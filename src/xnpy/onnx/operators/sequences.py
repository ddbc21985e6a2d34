"""Lists of tensors, which exporters write for `split`, `unbind` and what a loop appends to."""

from typing import Any

import numpy as np

import xnpy
from xnpy import Tensor
from xnpy.onnx.operators.shapes import parts_of
from xnpy.onnx.table import operator
from xnpy.onnx.values import Host, Value


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> Value:
    return []


@operator("SequenceConstruct")
def construct(*inputs: Tensor[Any]) -> Value:
    return list(inputs)


@operator("SequenceLength")
def length(sequence: Value) -> Host:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def entry(sequence: Value, position: int) -> Value:
    return sequence[position]


@operator("SequenceInsert")
def insert(sequence: Value, x: Tensor[Any], position: int | None = None) -> Value:
    position = len(sequence) if position is None else position
    if abs(position) > len(sequence):
        raise xnpy.IndexRangeError(f"the position must be from {-len(sequence)} to {len(sequence)}, got {position}")
    return [*sequence[:position], x, *sequence[position:]]


@operator("SequenceErase")
def erase(sequence: Value, position: int | None = None) -> Value:
    rest = list(sequence)
    del rest[-1 if position is None else position]
    return rest


@operator("SplitToSequence")
def split(x: Tensor[Any], lengths: Host | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    if lengths is None and not keepdims:
        return list(xnpy.unstack(x, axis=axis))
    if lengths is not None and lengths.ndim:
        return parts_of(x, axis, lengths.tolist())
    each, whole = 1 if lengths is None else lengths.item(), x.shape[axis]
    return parts_of(x, axis, [min(each, whole - start) for start in range(0, whole, each)])


@operator("ConcatFromSequence")
def join(sequence: Value, *, axis: int, new_axis: int = 0) -> Tensor[Any]:
    return (xnpy.stack if new_axis else xnpy.concat)(sequence, axis=axis)
