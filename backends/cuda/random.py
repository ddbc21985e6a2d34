"""The random ops."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.launch import BOTH, FLOATS, Template, blocks_for, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream
from xnpy.core.uniform import uniform_range

_SAMPLE: Final = Template("random.cu", "sample", "4qQ4d", each(BOTH, FLOATS))


def _sample(
    stream: Stream, normal: bool, dst: CudaStorage, count: int, seed: int, offset: int | CudaStorage, *constants: float
) -> None:
    where = (0, offset) if isinstance(offset, int) else (offset.byte_offset, 0)
    # The offset may skip up to three words of the first counter.
    blocks = blocks_for(-(-(count + 3) // 4))
    _SAMPLE.launch(stream, (normal, NAMES[dst.dtype]), blocks, dst.byte_offset, *where, count, seed, *constants)


class RandomOps(CudaOps):
    @override
    def rand_uniform(
        self, dst: CudaStorage, /, *, count: int, lo: float, up: float, seed: int, offset: int | CudaStorage = 0
    ) -> None:
        _sample(self._stream, False, dst, count, seed, offset, *uniform_range(dst.dtype, lo, up))

    @override
    def randn(
        self, dst: CudaStorage, /, *, count: int, mean: float, std: float, seed: int, offset: int | CudaStorage = 0
    ) -> None:
        _sample(self._stream, True, dst, count, seed, offset, mean, std, 0.0, 0.0)
