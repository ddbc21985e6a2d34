"""The block formats of quantized tensors: one record for each, which rules, backends and file readers all read."""

from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

QuantFormat: TypeAlias = Literal[
    "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"
]


@dataclass(frozen=True, slots=True)
class BlockFormat:
    """How a row is cut into blocks. What a block's bytes mean is left to each backend's unpacker."""

    name: QuantFormat
    gguf_type: int
    block_values: int
    block_bytes: int
    scale_offsets: tuple[int, ...]
    """Where a block holds a float16 scale or minimum. MXFP4 has none, and starts with an exponent byte instead."""
    has_packer: bool = False
    """Whether `quantize` writes it. The others need a search for their scales, which is `llama-quantize`'s job."""


BLOCK_FORMATS: Final[dict[QuantFormat, BlockFormat]] = {
    record.name: record
    for record in (
        BlockFormat("q4_0", gguf_type=2, block_values=32, block_bytes=18, scale_offsets=(0,), has_packer=True),
        BlockFormat("q8_0", gguf_type=8, block_values=32, block_bytes=34, scale_offsets=(0,), has_packer=True),
        BlockFormat("q4_1", gguf_type=3, block_values=32, block_bytes=20, scale_offsets=(0, 2), has_packer=True),
        BlockFormat("q5_0", gguf_type=6, block_values=32, block_bytes=22, scale_offsets=(0,), has_packer=True),
        BlockFormat("q5_1", gguf_type=7, block_values=32, block_bytes=24, scale_offsets=(0, 2), has_packer=True),
        BlockFormat("q2_k", gguf_type=10, block_values=256, block_bytes=84, scale_offsets=(80, 82)),
        BlockFormat("q3_k", gguf_type=11, block_values=256, block_bytes=110, scale_offsets=(108,)),
        BlockFormat("q4_k", gguf_type=12, block_values=256, block_bytes=144, scale_offsets=(0, 2)),
        BlockFormat("q5_k", gguf_type=13, block_values=256, block_bytes=176, scale_offsets=(0, 2)),
        BlockFormat("q6_k", gguf_type=14, block_values=256, block_bytes=210, scale_offsets=(208,)),
        BlockFormat("iq4_nl", gguf_type=20, block_values=32, block_bytes=18, scale_offsets=(0,)),
        BlockFormat("iq4_xs", gguf_type=23, block_values=256, block_bytes=136, scale_offsets=(0,)),
        BlockFormat("mxfp4", gguf_type=39, block_values=32, block_bytes=17, scale_offsets=(), has_packer=True),
    )
}

QUANT_FORMATS: Final[tuple[QuantFormat, ...]] = tuple(BLOCK_FORMATS)
PACKABLE_FORMATS: Final[tuple[QuantFormat, ...]] = tuple(
    name for name in QUANT_FORMATS if BLOCK_FORMATS[name].has_packer
)

IQ4_VALUES: Final = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the codes of IQ4_NL and IQ4_XS stand for."""

MXFP4_VALUES: Final = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""What MXFP4's codes stand for, doubled to make them whole. An exponent byte e scales them by 2**(e - 128)."""


def packed_bytes(format: QuantFormat, count: int) -> int:
    """The bytes that `count` values take in `format`."""
    record = BLOCK_FORMATS[format]
    return count // record.block_values * record.block_bytes
