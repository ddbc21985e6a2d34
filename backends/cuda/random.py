"""The random ops."""

from typing import Final

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.launch import BOTH, FLOATS, Template, each, grid_for
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Stream
from xnpy.core.uniform import uniform_range

_SAMPLE: Final = Template("random.cu", "sample", each(BOTH, FLOATS))


def _sample(
    stream: Stream,
    normal: bool,
    dst: CudaStorage,
    count: int,
    seed: int,
    offset: int | CudaStorage,
    shift: float,
    scale: float,
    least: float = 0.0,
    most: float = 0.0,
) -> None:
    device_offset, host_offset = (0, offset) if isinstance(offset, int) else (offset.byte_offset, 0)
    # The offset may skip up to three words of the first counter.
    grid = grid_for(-(-(count + 3) // 4))
    _SAMPLE.launch(
        stream,
        (normal, NAMES[dst.dtype]),
        grid,
        dst=dst.byte_offset,
        device_offset=device_offset,
        offset=host_offset,
        count=count,
        seed=seed,
        shift=shift,
        scale=scale,
        least=least,
        most=most,
    )


class RandomOps(CudaOps):
    @override
    def rand_uniform(
        self, dst: CudaStorage, /, *, count: int, lo: float, up: float, seed: int, offset: int | CudaStorage = 0
    ) -> None:
        start, width, least, most = uniform_range(dst.dtype, lo, up)
        _sample(self._stream, False, dst, count, seed, offset, start, width, least, most)

    @override
    def randn(
        self, dst: CudaStorage, /, *, count: int, mean: float, std: float, seed: int, offset: int | CudaStorage = 0
    ) -> None:
        _sample(self._stream, True, dst, count, seed, offset, mean, std)
