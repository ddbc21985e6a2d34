"""Copying several parts into one buffer."""

import functools
from typing import Final

from typing_extensions import override

from xnpy.backends.bits import WORDS
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.generated import Launch, ProgramTemplate
from xnpy.backends.cuda.launch import BLOCK, PACK_BYTES, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.parts import Part, parts_of
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import MOST_PARTS, Assembly

TEMPLATE: Final = ProgramTemplate("assembly.cu", "assemble", 1 + MOST_PARTS)
_PART, _AXIS = Struct("assembly.cu", "Part"), Struct("assembly.cu", "PartAxis")
_MOST_AXES: Final = constant("assembly.cu", "PART_AXES")

_MOST_BYTES: Final = 8 << 20
_MOST_TRANSPOSED_BYTES: Final = 1 << 20
"""Of a part. A larger one is left to `copy_strided`, whose faster kernels repay a launch of their own."""


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(device: Device, plan: Assembly, dtype: DType) -> tuple[Launch | None, list[Part]]:
    """The launch for the small parts, and the large ones."""
    size, lanes = dtype.itemsize, PACK_BYTES // dtype.itemsize
    small, large = parts_of(plan, _MOST_BYTES // size, _MOST_TRANSPOSED_BYTES // size, _MOST_AXES)
    if not small:
        return None, large
    blocks, parts = 0, []
    for source, dst, src in small:
        # A row may start anywhere within its first window.
        windows = -(-(dst.shape[-1] + lanes - 1) // lanes)
        axes = list(zip(dst.shape, dst.strides, src.strides, strict=True))[::-1]
        threads = dst.size // dst.shape[-1] * windows
        parts.append(
            _PART.of(
                first_block=blocks,
                threads=threads,
                windows=windows,
                source=source,
                dst_offset=dst.offset,
                src_offset=src.offset,
                rank=len(axes),
                axis=[_AXIS.of(extent=extent, dst=to, src=step) for extent, to, step in axes],
            )
        )
        blocks += -(-threads // BLOCK)
    return TEMPLATE.prepare(device, (WORDS[dtype],), grid_of(blocks), address=(), parts=len(parts), part=parts), large


class AssemblyOps(CudaOps):
    @override
    def assemble(self, /, *buffers: CudaStorage, plan: Assembly) -> None:
        dst, stream = buffers[0], self._stream
        launch, large = _prepared(stream.device, plan, dst.dtype)
        for source, dst_layout, src_layout in large:
            self.copy_strided(dst, buffers[source], dst_layout=dst_layout, src_layout=src_layout)
        if launch:
            launch(stream, [each.byte_offset for each in buffers])
