"""The block formats of quantized tensors: one record for each, which rules, backends and file readers all read."""

from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

QuantFormat: TypeAlias = Literal["q4_0", "q8_0"]


@dataclass(frozen=True, slots=True)
class BlockFormat:
    """How a row is cut into blocks. What a block's bytes mean is left to each backend's unpacker."""

    name: QuantFormat
    gguf_type: int
    block_values: int
    block_bytes: int
    scale_offsets: tuple[int, ...]
    """Where a block holds a float16 scale. Its other bytes may be anything, so random ones make valid test data."""


BLOCK_FORMATS: Final[dict[QuantFormat, BlockFormat]] = {
    record.name: record
    for record in (
        BlockFormat("q4_0", gguf_type=2, block_values=32, block_bytes=18, scale_offsets=(0,)),
        BlockFormat("q8_0", gguf_type=8, block_values=32, block_bytes=34, scale_offsets=(0,)),
    )
}

QUANT_FORMATS: Final[tuple[QuantFormat, ...]] = tuple(BLOCK_FORMATS)


def packed_bytes(format: QuantFormat, count: int) -> int:
    """The bytes that `count` values take in `format`."""
    record = BLOCK_FORMATS[format]
    return count // record.block_values * record.block_bytes
