"""Choosing the kernel, and its grid, for a product that reads a packed weight as it lies."""

import functools
import math
from collections.abc import Callable
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.compiler import HOPPER
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import COPY_ENGINE_FROM, Device
from xnpy.backends.cuda.integers import NO_INTEGERS
from xnpy.backends.cuda.launch import (
    FLOATS,
    PACK_BYTES,
    STATIC_SHARED_BYTES,
    Instance,
    Template,
    each,
    grid_for,
    grid_of,
)
from xnpy.backends.cuda.stream import Grid
from xnpy.core.dtypes import DType
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import ExpertGemm

_RUN, _SLAB = constant("formats.cuh", "RUN"), constant("formats.cuh", "SLAB")
_STRIP_ROWS, _ROUNDED_BYTES = constant("strips.cuh", "STRIP_ROWS"), constant("rounding.cuh", "ROUNDED_BYTES")
_MOST_WARPS, _READERS = constant("quantized_int8.cu", "MOST_WARPS"), constant("quantized_token.cu", "READERS")
_HALF_ROWS, _RING_BYTES = constant("quantized_half.cu", "BLOCK_ROWS"), constant("quantized_half.cu", "RING_BYTES")
_MOST_STAGES, _TILE_ALIGNMENT = constant("ring.cuh", "MOST_STAGES"), constant("tiles.cuh", "TILE_ALIGNMENT")

_LONGEST_ROW: Final = 1 << 26
"""The kernels count the bytes of a strip in 32 bits."""
_BYTES_ON_THE_WAY: Final = 37_000
"""The bytes that memory delivers to one SM within its latency. More in flight would only queue."""
_SMALL_WEIGHT: Final = 1 << 22
"""Up to this many values, a product is bound by latency."""
_MOST_BATCH: Final = 8
"""The most slabs of activations that `int8_product` fetches at a time."""

BLOCK_ALIGNMENTS: Final = {format: math.gcd(record.block_bytes, PACK_BYTES) for format, record in BLOCK_FORMATS.items()}
"""The alignment that every kernel needs of a packed weight, in bytes."""


def _alignments(format: QuantFormat) -> tuple[int, int]:
    """The alignment of a slab if rows are whole slabs, and if they are any number of blocks."""
    return math.gcd(packed_bytes(format, _SLAB), PACK_BYTES), BLOCK_ALIGNMENTS[format]


def _alignment_of(format: QuantFormat, skew: int, k: int) -> int:
    best, least = _alignments(format)
    return least if k % _SLAB or skew % best else best


def _stage_bytes(format: QuantFormat, alignment: int) -> int:
    """`Strip::STAGE_BYTES` in strips.cuh."""
    packs = -(-(packed_bytes(format, _SLAB) + PACK_BYTES - alignment) // PACK_BYTES)
    return _STRIP_ROWS * (packs | 1) * PACK_BYTES


def _int8_instance(format: QuantFormat, alignment: int, tokens: int) -> tuple[str, int, int, int]:
    """More than two stages help only where memory sets the pace."""
    stages = 4 * _stage_bytes("q4_0", PACK_BYTES) // _stage_bytes(format, alignment) if tokens == 4 else 2
    return format, alignment, max(stages, 2), tokens


_ALIGNED_FORMATS: Final = [(format, each) for format in QUANT_FORMATS for each in sorted({*_alignments(format)})]
_ROUND: Final = Template("quantized_int8.cu", "round_activations", each((32, 256), FLOATS))
_INT8: Final = Template(
    "quantized_int8.cu",
    "int8_product",
    [_int8_instance(*aligned, tokens) for aligned in _ALIGNED_FORMATS for tokens in (4, 8, 16, 32)],
    scope="Format",
    shared_varies=True,
)
_TOKEN: Final = Template("quantized_token.cu", "token_product", _ALIGNED_FORMATS, scope="Format", shared_varies=True)
_SIZES, _PACE = Struct("formats.cuh", "Sizes"), Struct("ring.cuh", "Pace")
EXPERTS: Final = Struct("experts.cuh", "Experts")
_INT8_PLAN, _TOKEN_PLAN = Struct("quantized_int8.cu", "Int8Plan"), Struct("quantized_token.cu", "TokenPlan")
_TILE: Final = Template("quantized_half.cu", "tile_activations", [("uint16",)])
_HALF: Final = Template(
    "quantized_half.cu", "half_product", each(_ALIGNED_FORMATS, ("float16", "bfloat16"), (128, 256)), scope="Format"
)


class Arrangement(NamedTuple):
    """A kernel that writes the activations to scratch memory in tiles, as a product wants them."""

    template: Template
    instance: Instance
    grid: Grid
    tile_tokens: int
    scratch_bytes: int


class Product(NamedTuple):
    template: Template
    instance: Instance
    grid: Grid
    plan: Callable[[Slots], Slots]
    """Takes the kernels' `Experts`."""
    m: int
    arrangement: Arrangement | None = None


@functools.cache
def no_experts() -> Slots:
    return EXPERTS.of(ids=NO_INTEGERS, order=0, tiles=0, fault=0, op=0, count=0, stride=0, pairs_per_row=0)


def most_tiles(plan: ExpertGemm, size: int) -> int:
    """The most tiles of `size` pairs that any ids can make. Each expert in use may have one that is not full."""
    used = min(plan.experts, plan.ids.size)
    return used + (plan.ids.size - used) // size


class _Problem(NamedTuple):
    device: Device
    format: QuantFormat
    alignment: int
    dtype: DType
    m: int
    n: int
    k: int

    @property
    def slabs(self) -> int:
        return -(-self.k // _SLAB)

    def plan(self, struct: Struct | None = None, **others: object) -> Callable[[Slots], Slots]:
        """The kernels' `Sizes`, or a struct that holds them."""

        @functools.lru_cache(maxsize=1)
        def with_experts(experts: Slots) -> Slots:
            sizes = _SIZES.of(m=self.m, n=self.n, k=self.k, precision=self.dtype.precision, experts=experts)
            return struct.of(sizes=sizes, **others) if struct else sizes

        return with_experts

    @property
    def room(self) -> int:
        return self.device.shared_memory - STATIC_SHARED_BYTES


def _token_by_token(problem: _Problem) -> Product | None:
    """None if the card has no copy engine, or the rows are too long."""
    (device, format, alignment, _, m, n, k), quads = problem, -(-problem.slabs // 4)
    if device.capability < COPY_ENGINE_FROM or 4 * quads > _READERS:
        return None
    # Each row's sums wait in shared memory, so a very tall weight takes several waves of blocks.
    processors = max(device.processors // m, 1)
    waves = -(-n * quads * 4 // (processors * problem.room // 4))
    block_rows = -(-n // (waves * processors))
    chunk_rows = min(_READERS // 4 // quads, block_rows)
    # A row's last slab is read whole.
    stage_bytes = chunk_rows * packed_bytes(format, k) + packed_bytes(format, -k % _SLAB) + 2 * PACK_BYTES + 127 & -128
    rest = problem.slabs * _ROUNDED_BYTES + (block_rows + chunk_rows) * quads * 4
    chunks = -(-block_rows // chunk_rows)
    stages = min((problem.room - rest) // stage_bytes, chunks, _MOST_STAGES)
    if stages < min(chunks, 2):
        return None
    early = max(round(_BYTES_ON_THE_WAY / stage_bytes), 1)
    plan = problem.plan(
        _TOKEN_PLAN,
        quads=quads,
        block_rows=block_rows,
        chunk_rows=chunk_rows,
        stages=stages,
        stage_bytes=stage_bytes,
        pace=_PACE.of(early=min(early, stages), late=min(3 * early, stages)),
    )
    grid = grid_of(m * -(-n // block_rows), _READERS + 32, shared=stages * stage_bytes + rest)
    return Product(_TOKEN, (format, alignment), grid, plan, m)


def _in_int8(problem: _Problem, tokens: int = 0) -> Product:
    """As few blocks as fill the card, since each has to read all of its tokens. `tokens` fixes the size of a tile."""
    (device, format, alignment, dtype, m, n, k), slabs = problem, problem.slabs
    own_bytes = (m if m < 3 else 4) * slabs * _ROUNDED_BYTES
    # For a small weight, reading it twice costs less than the launch of a kernel that rounds.
    rounds_itself = not tokens and m <= (8 if n * k <= _SMALL_WEIGHT else 4) and own_bytes <= problem.room // 5
    tokens = tokens or (4 if rounds_itself else 8 if m <= 8 else 16 if m <= 16 else 32)
    instance, tiles, all_strips = _int8_instance(format, alignment, tokens), -(-m // tokens), -(-n // _STRIP_ROWS)
    warp_bytes = instance[2] * _stage_bytes(format, alignment)

    def shared(strips: int, groups: int, batch: int = 1) -> int:
        buffers = groups * min(2 * batch, -(-slabs // groups))
        return strips * groups * warp_bytes + (own_bytes if rounds_itself else buffers * tokens * _ROUNDED_BYTES)

    most_strips = min((problem.room - shared(0, 1)) // warp_bytes, _MOST_WARPS)
    for_each_sm = -(-all_strips // max(device.processors // tiles, 1))
    strips = -(-for_each_sm // -(-for_each_sm // most_strips))
    choices = [each for each in range(1, min(_MOST_WARPS // strips, slabs) + 1) if shared(strips, each) <= problem.room]
    # A round lasts as long as the busiest of an SM's four schedulers needs, and a little more.
    groups = min(choices, key=lambda each: (-(-strips * each // 4) + 1.5) * -(-slabs // each))
    batch = max(each for each in range(1, _MOST_BATCH + 1) if shared(strips, groups, each) <= problem.room)
    # A block that starts early takes any place that is free, so two could share an SM while another has none.
    least_shared = device.shared_memory // 2 + STATIC_SHARED_BYTES if n * k > _SMALL_WEIGHT else 0
    grid = grid_of(
        tiles * -(-all_strips // strips), 32 * strips, groups, shared=max(shared(strips, groups, batch), least_shared)
    )
    warps, block_values = tiles * tokens * slabs, BLOCK_FORMATS[format].block_values
    rounding = Arrangement(_ROUND, (block_values, NAMES[dtype]), grid_for(32 * warps), tokens, warps * _ROUNDED_BYTES)
    return Product(_INT8, instance, grid, problem.plan(_INT8_PLAN, batch=batch), m, None if rounds_itself else rounding)


def _in_half(problem: _Problem, tokens: int) -> Product:
    (_, format, alignment, dtype, m, n, _), warps = problem, _HALF_ROWS // _STRIP_ROWS
    tiles, shared = -(-m // tokens), 2 * warps * _stage_bytes(format, alignment) + _TILE_ALIGNMENT + _RING_BYTES
    grid, count = grid_of(tiles * -(-n // _HALF_ROWS), 32, warps, shared=shared), tiles * tokens * problem.slabs * _SLAB
    tiling = Arrangement(_TILE, ("uint16",), grid_for(count // _RUN), tokens, count * dtype.itemsize)
    return Product(_HALF, (format, alignment, NAMES[dtype], tokens), grid, problem.plan(), m, tiling)


def _half_block_time(tokens: int, slabs: int) -> float:
    """In microseconds on an H200."""
    return slabs * 2 + 3 if tokens == 128 else slabs * 2.75 + 4


def _for_many_half_tokens(problem: _Problem) -> Product | None:
    """The way whose busiest SM ends first, by estimates in microseconds on an H200. Most figures are for one slab."""
    (device, format, _, _, m, n, k), slabs = problem, problem.slabs

    def waves(rows: int, tokens: int) -> int:
        return -(-(-(-n // rows) * -(-m // tokens)) // device.processors)

    # The sums of small blocks are scaled one by one, and twice if there are offsets.
    record = BLOCK_FORMATS[format]
    in_int8 = 0.14 if record.block_values == _SLAB else 0.17 if len(record.scale_offsets) < 2 else 0.25
    ways: list[tuple[float, Callable[[], Product | None]]] = [
        (waves(_STRIP_ROWS, 32) * slabs * in_int8, lambda: _in_int8(problem)),
        (n * k / (_SLAB * device.processors) * (0.055 + m * 7.8e-5) + 0.5, lambda: None),
    ]
    if device.architecture == HOPPER:
        ways += [
            (waves(_HALF_ROWS, size) * _half_block_time(size, slabs), functools.partial(_in_half, problem, size))
            for size in (128, 256)
        ]
    return min(ways, key=lambda way: way[0])[1]()


@functools.lru_cache(maxsize=CACHE_SIZE)
def choose(device: Device, format: QuantFormat, dtype: DType, skew: int, m: int, n: int, k: int) -> Product | None:
    """For a weight that starts `skew` bytes into a pack, as its blocks may. None means unpacking it for cuBLAS."""
    # The kernels work on whole slabs, most of which a short row would waste.
    if k > _LONGEST_ROW or (k < _SLAB // 2 and m > 256):
        return None
    problem = _Problem(device, format, _alignment_of(format, skew, k), dtype, m, n, k)
    if m > 32 and dtype.is_half:
        return _for_many_half_tokens(problem)
    # A weight of middling size has too few strips to fill the card, and two tokens can each read it from L2.
    are_apart = m == 1 or (m == 2 and _SMALL_WEIGHT // 2 < n * k <= 4 * _SMALL_WEIGHT)
    return (_token_by_token(problem) if are_apart else None) or _in_int8(problem)


@functools.lru_cache(maxsize=CACHE_SIZE)
def for_experts(device: Device, plan: ExpertGemm, dtype: DType, skew: int) -> Product | None:
    """None if the rows are too long. If the product has an arrangement, the pairs must be sorted first."""
    assert plan.format
    if plan.k > _LONGEST_ROW:
        return None
    pairs, usual = plan.ids.size, plan.ids.size / plan.experts
    problem = _Problem(device, plan.format, _alignment_of(plan.format, skew, plan.k), dtype, pairs, plan.n, plan.k)
    if pairs <= min(max(1.5 * plan.experts, 4), device.processors) and (product := _token_by_token(problem)):
        return product
    if usual > 40 and dtype.is_half and device.architecture == HOPPER:
        # An expert's last tile is half empty on average.
        tokens = min(128, 256, key=lambda size: max(usual / size + 0.5, 1) * _half_block_time(size, problem.slabs))
        return _in_half(problem._replace(m=most_tiles(plan, tokens) * tokens), tokens)
    tokens = 8 if usual <= 6 else 16 if usual <= 14 else 32
    return _in_int8(problem._replace(m=most_tiles(plan, tokens) * tokens), tokens)
