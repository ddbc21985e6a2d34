"""Tensors in GGUF's block formats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic, final

import numpy as np

from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, DType, float32, uint8
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import Shape, dense
from xnpy.core.rules.checks import one_of
from xnpy.core.rules.quantized import check_packable
from xnpy.core.storage import S, U
from xnpy.tensor import arguments
from xnpy.tensor.creation import asarray
from xnpy.tensor.manipulation import contiguous, reshape
from xnpy.tensor.tensor import Tensor, allocate, flat


def packed_shape(op: str, shape: Shape, format: QuantFormat) -> Shape:
    """The shape in bytes of a quantized tensor."""
    one_of(op, "format", format, QUANT_FORMATS)
    block_values = BLOCK_FORMATS[format].block_values
    if not shape or shape[-1] % block_values:
        raise ArgumentError(needs(op, "the last axis", f"a multiple of {block_values} long", f"shape {shape}"))
    return (*shape[:-1], packed_bytes(format, shape[-1]))


@final
class QuantizedTensor(Generic[S]):
    """A tensor whose last axis is packed in blocks of one of GGUF's formats.

    `nn.linear`, `nn.expert_linear` and `nn.embedding` take one as their weight. `quantize` and `load` make them.

    - `packed` is a uint8 tensor with the same leading axes, whose last axis holds the bytes of one row.
    - `format` names the format, such as `"q4_0"`.
    - `shape` is the shape of the values.
    """

    __slots__ = ("format", "packed", "shape")

    def __init__(self, packed: Tensor[S], format: QuantFormat) -> None:
        op = "QuantizedTensor"
        arguments.tensor(op, "packed", packed, frozenset({uint8}))
        one_of(op, "format", format, QUANT_FORMATS)
        record = BLOCK_FORMATS[format]
        if not packed.shape or packed.shape[-1] % record.block_bytes:
            raise ArgumentError(
                needs(op, "packed", f"rows of whole {record.block_bytes}-byte blocks", f"shape {packed.shape}")
            )
        self.packed, self.format = contiguous(packed), format
        self.shape: Shape = (*packed.shape[:-1], packed.shape[-1] // record.block_bytes * record.block_values)

    def __reduce__(self) -> tuple[type[QuantizedTensor[S]], tuple[Tensor[S], QuantFormat]]:
        return QuantizedTensor, (self.packed, self.format)

    @staticmethod
    def frombytes(
        data: bytes, shape: Sequence[int], format: QuantFormat, *, device: Backend[U] | str | None = None
    ) -> QuantizedTensor[U]:
        """A quantized tensor of `shape` values with a copy of the blocks in `data`, as `tobytes` gives them."""
        packed = packed_shape("frombytes", arguments.ints("frombytes", "shape", shape, 0), format)
        if len(data) != math.prod(packed):
            raise ArgumentError(
                needs("frombytes", "data", f"{math.prod(packed)} bytes for {format} of shape {shape}", len(data))
            )
        return QuantizedTensor(asarray(np.frombuffer(data, np.uint8).reshape(packed), device=device), format)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def block_values(self) -> int:
        """How many values a block holds. A row can be cut only between blocks."""
        return BLOCK_FORMATS[self.format].block_values

    @property
    def device(self) -> Backend[S]:
        """The backend that holds the blocks."""
        return self.packed.device

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={self.shape}, format={self.format}, device={self.device.name})"

    def dequantize(self, dtype: DType = float32) -> Tensor[S]:
        """The values as a plain tensor of a float `dtype`. float32 holds them exactly."""
        result = allocate(self.device, dtype, dense(self.shape))
        self.device.dequantize(result.storage, flat(self.packed), format=self.format, count=result.size)
        return result

    def reshape(self, shape: Sequence[int]) -> QuantizedTensor[S]:
        """The values under another `shape`, as a view. Its last axis must be whole blocks too."""
        shape = arguments.ints("reshape", "shape", shape, -1)
        packed = shape if shape[-1:] == (-1,) else packed_shape("reshape", shape, self.format)
        return QuantizedTensor(reshape(self.packed, packed), self.format)

    def tobytes(self) -> bytes:
        """A copy of the blocks on the host, as a GGUF file stores them."""
        return self.packed.numpy().tobytes()

    def to_device(self, device: Backend[U] | str, /) -> QuantizedTensor[U]:
        """The same blocks on `device`: a view if they are there already, and else a copy."""
        return QuantizedTensor(self.packed.to_device(device), self.format)


def quantize(x: Tensor[S], format: QuantFormat, /) -> QuantizedTensor[S]:
    """Pack the floats of `x` in blocks along its last axis, whose length must be a multiple of 32.

    `format` is `"q4_0"`, `"q4_1"`, `"q5_0"`, `"q5_1"`, `"q8_0"` or `"mxfp4"`, and every backend gives the same bytes.
    xnpy only reads the other formats, which llama.cpp's `llama-quantize` writes.
    """
    arguments.tensor("quantize", "x", x, FLOATS)
    check_packable("quantize", format)
    packed = allocate(x.device, uint8, dense(packed_shape("quantize", x.shape, format)))
    x.device.quantize(packed.storage, flat(x), format=format, count=x.size)
    return QuantizedTensor(packed, format)
