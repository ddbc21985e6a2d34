"""The random ops."""

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cpu.launch import kernel
from xnpy.backends.cpu.memory import CpuStorage
from xnpy.core.backend import Backend
from xnpy.core.scalars import as_signed
from xnpy.core.uniform import uniform_range
from xnpy.kernels.cpu.target import LANES


def _sample(kind: str, dst: CpuStorage, count: int, seed: int, offset: int | CpuStorage, *constants: float) -> None:
    offsets, first = (0, offset) if isinstance(offset, int) else (offset.byte_offset, 0)
    # The offset may skip up to three words of the first counter.
    items = -(-(count + 3) // (4 * LANES))
    kernel("random.sample", kind=kind, dtype=NAMES[dst.dtype]).run(
        items,
        400,
        dst=dst.byte_offset,
        offsets=offsets,
        offset=first,
        count=count,
        seed=as_signed(seed),
        constants=constants,
    )


class RandomOps(Backend[CpuStorage]):
    @override
    def rand_uniform(
        self, dst: CpuStorage, /, *, count: int, lo: float, up: float, seed: int, offset: int | CpuStorage = 0
    ) -> None:
        _sample("uniform", dst, count, seed, offset, *uniform_range(dst.dtype, lo, up))

    @override
    def randn(
        self, dst: CpuStorage, /, *, count: int, mean: float, std: float, seed: int, offset: int | CpuStorage = 0
    ) -> None:
        _sample("normal", dst, count, seed, offset, mean, std, 0.0, 0.0)
