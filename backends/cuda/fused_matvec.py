"""`fused_product` for a matrix times a vector: which plans the kernel takes, and on what grid."""

import functools
from typing import Final, NamedTuple

from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import COPY_ENGINE_FROM, Device
from xnpy.backends.cuda.generated import (
    Lanes,
    Launch,
    ProgramTemplate,
    TemplateArguments,
    addresses_of,
    aligned_among,
    bits,
    copying,
    for_all_buffers,
    has_room_for_scalars,
    scalar_slots,
)
from xnpy.backends.cuda.launch import PACK_BYTES, STATIC_SHARED_BYTES, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import MOST_BUFFERS

_KERNEL: Final = ProgramTemplate("fused_matvec.cu", "fused_matvec", 2 * MOST_BUFFERS + 2)
_OPERANDS, _PACE = Struct("fused_matvec.cu", "Operands"), Struct("ring.cuh", "Pace")
_MOST_READERS, _MOST_STAGES = constant("fused_matvec.cu", "MOST_READERS"), constant("ring.cuh", "MOST_STAGES")

_MOST_WINDOWS: Final = 8
"""The most windows that a thread holds of the vector, and that it reads from one chunk of the matrix."""
_EARLY_BYTES, _LATE_BYTES = 32 << 10, 64 << 10
"""The bytes in flight to each SM, before the vector is ready and after. More would delay other kernels' loads."""
_NARROW_BYTES: Final = 1536
"""Up to this width (a matrix's shorter side), a model's matrices are too small to gain from an early start."""


class Matvec(NamedTuple):
    """A plan in the kernel's terms. If it has no `before`, a copy that is not stored stands in."""

    before: ProgramPlan
    matrix: int
    """The matrix's place among the plan's buffers."""
    n: int
    k: int


def _step(layout: Layout) -> int:
    """The stride from element to element, in a layout with at most one axis longer than 1."""
    return next((stride for extent, stride in zip(layout.shape, layout.strides, strict=True) if extent > 1), 0)


def _makes_only(before: ProgramPlan, vector: Layout) -> bool:
    """Whether the program runs over a single row, and its first destination is the vector."""
    made, row = before.layouts[0], before.shape[-before.row_axes :]
    is_one_row = made.size == vector.size == max(row, default=1) and made.shape == before.shape
    return is_one_row and (made.offset, _step(made)) == (vector.offset, _step(vector))


@functools.lru_cache(maxsize=CACHE_SIZE)
def as_matvec(device: Device, plan: FusedProduct) -> Matvec | None:
    """None unless the card has a copy engine, and the matrix is dense rows of whole packs that are not too long."""
    gemm, before, size = plan.product, plan.before, plan.dtype.itemsize
    if device.capability < COPY_ENGINE_FROM or not isinstance(gemm, Gemm) or gemm.batch > 1:
        return None
    is_swapped = gemm.m > 1 and not before
    gemm = gemm.transposed() if is_swapped else gemm
    if gemm.m > 1 or not 0 < gemm.n < 2**30 or not gemm.rhs.permute((0, 2, 1)).is_contiguous:
        return None
    packs, rest = divmod(gemm.k * size, PACK_BYTES)
    if rest or gemm.rhs.offset * size % PACK_BYTES or not 0 < packs <= _MOST_WINDOWS * _MOST_READERS:
        return None
    if before and not _makes_only(before, gemm.lhs):
        return None
    before = before or copying(plan.dtype, Layout(gemm.lhs.shape), gemm.lhs)
    if not has_room_for_scalars(before) or not has_room_for_scalars(plan.after):
        return None
    return Matvec(before, len(plan.layouts) - len(plan.after.program.sources) - is_swapped, gemm.n, gemm.k)


def _operands(plan: ProgramPlan) -> Slots:
    strides = [_step(layout) * dtype.itemsize for layout, dtype in zip(plan.layouts, plan.dtypes, strict=True)]
    return _OPERANDS.of(stride=strides, scalar=scalar_slots(plan))


def _windows_for(matvec: Matvec, dtype: DType) -> int:
    return -(-matvec.k * dtype.itemsize // (PACK_BYTES * _MOST_READERS))


def instance_for(plan: FusedProduct, matvec: Matvec, aligned: int) -> TemplateArguments:
    """`aligned` has a bit for each buffer of the program before the product."""
    before, windows, count = matvec.before, _windows_for(matvec, plan.dtype), PACK_BYTES // plan.dtype.itemsize
    steps = list(map(_step, before.layouts))
    lanes = Lanes(count, bits(step == 1 for step in steps) & aligned, bits(step == 0 for step in steps))
    return before.program, lanes, plan.after.program, plan.before is not None, windows, _rows_for(windows)


def _rows_for(windows: int) -> int:
    """The rows in a chunk."""
    return 1 << (_MOST_WINDOWS // windows).bit_length() - 1


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(device: Device, plan: FusedProduct, matvec: Matvec, aligned: int) -> Launch:
    n, pitch, windows = matvec.n, matvec.k * plan.dtype.itemsize, _windows_for(matvec, plan.dtype)
    warps, rows = -(-pitch // (PACK_BYTES * 32 * windows)), _rows_for(windows)
    # Short rows need few readers, so several blocks share an SM.
    together = _MOST_READERS // 32 // warps
    blocks = min(device.processors * together, -(-n // rows))
    chunks, stage_bytes = -(-n // (blocks * rows)), rows * pitch
    sums = min(chunks * rows, 32 * warps) * warps * plan.dtype.compute.itemsize
    room = device.shared_memory // together - 2 * STATIC_SHARED_BYTES
    stages = min((room - sums) // stage_bytes, chunks, _MOST_STAGES)
    early, late = (min(max(round(each / together / stage_bytes), 1), stages) for each in (_EARLY_BYTES, _LATE_BYTES))
    return _KERNEL.prepare(
        device,
        instance_for(plan, matvec, aligned),
        grid_of(blocks, 32 * (warps + 1), shared=stages * stage_bytes + sums),
        before_address=(),
        after_address=(),
        matrix=0,
        is_settled=0,
        n=n,
        k=matvec.k,
        stages=stages,
        holds_next_back=min(n, matvec.k) * plan.dtype.itemsize <= _NARROW_BYTES,
        pace=_PACE.of(early=early, late=late),
        before=_operands(matvec.before),
        after=_operands(plan.after),
    )


def multiply(matvec: Matvec, backend: CudaOps, buffers: tuple[CudaStorage, ...], plan: FusedProduct) -> bool:
    """False if the matrix is not aligned."""
    stream, addresses = backend._stream, addresses_of(buffers, plan.layouts)
    if (matrix := addresses[matvec.matrix]) % PACK_BYTES:
        return False
    before, lhs, rhs, destinations, sources = plan.split(addresses)
    before, after = before or (0, rhs if lhs == matrix else lhs), (*destinations, 0, *sources)
    padded = for_all_buffers(before) + for_all_buffers(after)
    launch = _prepared(stream.device, plan, matvec, aligned_among(list(before)))
    launch(stream, (*padded, matrix, stream.is_settled(buffers[matvec.matrix])))
    return True
