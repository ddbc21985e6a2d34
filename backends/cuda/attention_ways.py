"""Choosing the kernels for attention, and how their blocks divide the work."""

import functools
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import hopper_attention
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import HALF_PRODUCTS_FROM, Device
from xnpy.backends.cuda.launch import BLOCK, BOTH, FLOATS, HALVES, PACK_BYTES, Instance, Template, each, power_of_two
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import AnyAttention, Attention
from xnpy.core.plans.attention import PAGE_MULTIPLE

_ROWS: Final = Template("attention_rows.cu", "attend_rows", each(FLOATS, BOTH, BOTH))
_FEW: Final = Template(
    "attention_few.cu", "attend_few", [*each(HALVES, ["64", "128"], BOTH), *each(HALVES, ["256"], [True])]
)
TILES: Final = Template("attention_tiles.cu", "attend_tiles", each(HALVES, ["64", "128", "256"], BOTH))
_SQUARES: Final = Template(
    "attention_squares.cu", "attend_squares", [*each([*HALVES, "float32"], ["64", "128"]), ("float32", "256")]
)
IN_TURNS: Final = hopper_attention.TEMPLATE

_THREADS: Final = constant("attention.cuh", "THREADS")
_of_rows, _of_few, _of_tiles, _of_squares = (
    functools.partial(constant, f"attention_{name}.cu") for name in ("rows", "few", "tiles", "squares")
)
_SEQUENCE_UNITS, _LEAST_UNITS = (constant("attention_shares.cuh", f"{name}_UNITS") for name in ("SEQUENCE", "LEAST"))
_FEW_QUERIES: Final = _of_few("FEW_QUERIES")

_MOST_KEYS: Final = 1 << 29
"""The kernel for a few queries of a half type counts keys in 32 bits."""


class Kernel(NamedTuple):
    template: Template
    instance: Instance
    rows: int
    """The queries of one block."""
    width: int
    height: int = 1
    shared: int = 0
    part_keys: int = 0
    """If the kernel splits the keys among blocks, how many are worth a part of their own."""
    blocks_per_processor: int = 1
    split_from: int = 2
    """Fewer parts are not worth the kernel that joins them."""
    copied: tuple[int, ...] = ()
    """Which of q, k and v must be copied first, as the kernel cannot read their layout."""


class Division(NamedTuple):
    """How blocks share the keys. attention_shares.cuh explains slots and parts, at its struct of this name."""

    most_queries: int
    slots: int
    slot_blocks: int
    most_parts: int
    """The parts that one sequence may be cut into."""
    unit: int = 0
    """If the slots are dealt, how many keys make a unit. Else 0."""


class Ways(NamedTuple):
    """The kernels of one call. Packed sequences need both: `split` for those with few queries, and else `whole`."""

    whole: Kernel | None
    """It takes whole sequences, in tiles of queries."""
    split: Kernel | None
    division: Division


class _Problem(NamedTuple):
    device: Device
    plan: AnyAttention
    dtype: DType
    aligned: tuple[bool, ...]
    """Which of dst, q, k and v have aligned rows."""

    @property
    def widest(self) -> int:
        return max(self.plan.q.shape[3], self.plan.v.shape[3])

    @property
    def columns(self) -> int:
        return max(power_of_two(self.widest), 64)

    @property
    def instance(self) -> tuple[str, str]:
        return NAMES[self.dtype], str(self.columns)

    @property
    def has_tensor_cores(self) -> bool:
        has_instance = (*self.instance, False) in TILES.instances
        return has_instance and self.device.capability >= HALF_PRODUCTS_FROM and self.aligned[0]


def _in_tiles(problem: _Problem) -> Kernel | None:
    (device, plan, dtype, aligned), columns = problem, problem.columns
    if not problem.has_tensor_cores or plan.q.shape[3] * dtype.itemsize % PACK_BYTES:
        return None
    is_hopper = hopper_attention.suits(device, plan)
    fits = (
        aligned[1 + i] and (not is_hopper or hopper_attention.can_map(x))
        for i, x in enumerate((plan.q, plan.k, plan.v))
    )
    copied = tuple(i for i, is_fit in enumerate(fits) if not is_fit)
    # A copy would take every page, in use or not.
    if plan.most_pages is not None and set(copied) - {0}:
        return None
    if is_hopper:
        # hopper_attention.py works out the instance and the grid.
        return Kernel(IN_TURNS, (), hopper_attention.TILE_QUERIES, 0, copied=copied)
    groups, rows = 2 if columns > _of_tiles("WIDEST_FOR_ONE_GROUP") else 1, _of_tiles("TILE_QUERIES")
    keys, stages = _of_tiles("TILE_KEYS"), _of_tiles("MOST_STAGES") // groups
    # The queries, each stage of keys and of values, and room to align them.
    shared = (rows + 2 * stages * keys) * columns * dtype.itemsize + constant("tiles.cuh", "TILE_ALIGNMENT")
    return Kernel(
        TILES, (*problem.instance, plan.mask is not None), rows, groups * _THREADS, shared=shared, copied=copied
    )


def _in_squares(problem: _Problem) -> Kernel | None:
    # Two int64 for each query, then the queries and the keys, both padded, and the values.
    side = _of_squares("SIDE")
    shared = side * (16 + 4 * (3 * problem.columns + 2 * _of_squares("ROW_PADDING")))
    fits = problem.instance in _SQUARES.instances and shared <= problem.device.shared_memory
    return Kernel(_SQUARES, problem.instance, side, _THREADS, 1, shared, 2 * side, 2) if fits else None


def _by_warps(problem: _Problem, *, is_dealt: bool) -> Kernel | None:
    instance = *problem.instance, is_dealt
    if not (problem.has_tensor_cores and instance in _FEW.instances and all(problem.aligned)):
        return None
    if problem.plan.most_keys + problem.plan.q.shape[2] > _MOST_KEYS:
        return None
    threads, blocks = (_of_few("DEALT_THREADS"), _of_few("DEALT_BLOCKS")) if is_dealt else (BLOCK, 1)
    part_keys = _of_few("WARP_ELEMENTS") // min(problem.columns, 128) * threads // 32
    split_from = 4 if problem.columns == 64 else 3
    return Kernel(_FEW, instance, _FEW_QUERIES, threads, 1, 0, part_keys, blocks, split_from)


def _by_rows(problem: _Problem, *, is_dealt: bool = False) -> Kernel | None:
    windows = power_of_two(-(-problem.widest * problem.dtype.itemsize // PACK_BYTES))
    # For wide rows the default's products are faster, but it would read the bounds of sequences back.
    if windows > 32 and problem.plan.is_batched:
        return None
    width, instance = min(windows, 32), (NAMES[problem.dtype], windows > 32, is_dealt)
    height = _THREADS // width
    return Kernel(_ROWS, instance, _of_rows("ROWS"), width, height, 0, 4 * height * _of_rows("KEYS_IN_FLIGHT"), 3)


def _divided(problem: _Problem, kernel: Kernel, queries: int, *, is_dealt: bool) -> Division:
    plan, processors = problem.plan, problem.device.processors
    heads, kv_heads, sequences = plan.q.shape[1], plan.k.shape[1], plan.sequences
    slot_blocks = kv_heads * -(-(heads // kv_heads * queries) // kernel.rows)
    keys = min(plan.most_keys, plan.reach[0] + queries)
    at_once = processors * kernel.blocks_per_processor // slot_blocks
    if not is_dealt:
        is_short = keys < kernel.split_from * kernel.part_keys
        parts = 1 if is_short else max(min(at_once // sequences, -(-keys // kernel.part_keys)), 1)
        return Division(queries, sequences * parts, slot_blocks, parts)
    # A window's keys are read from the start of their page.
    keys += PAGE_MULTIPLE * (keys < plan.most_keys)
    # A short sequence is a single unit, which leaves nothing to join.
    is_short = keys < _LEAST_UNITS * kernel.split_from * kernel.part_keys
    unit = max(power_of_two(keys), kernel.part_keys) if is_short else kernel.part_keys
    units = -(-keys // unit)
    slots = max(min(at_once, -(-(sequences * (units + _SEQUENCE_UNITS) - _SEQUENCE_UNITS) // _LEAST_UNITS)), 1)
    return Division(queries, slots, slot_blocks, min(slots, units, units // _LEAST_UNITS + 2), unit)


def _few_queries(plan: AnyAttention, kernel: Kernel) -> int:
    """The most queries with which a packed sequence counts as decoding: as many as fit the tiles of one query."""
    ratio = plan.q.shape[1] // plan.k.shape[1]
    return -(-ratio // kernel.rows) * kernel.rows // ratio


@functools.lru_cache(maxsize=CACHE_SIZE)
def choose(device: Device, plan: AnyAttention, dtype: DType, *aligned: bool) -> Ways | None:
    """`aligned` says which of dst, q, k and v have aligned rows. None for a batch whose rows are too wide."""
    problem = _Problem(device, plan, dtype, aligned)
    queries = plan.q.shape[2]
    is_packed = plan.packed_sequences is not None
    many = _in_tiles(problem) or _in_squares(problem) or _by_rows(problem)
    if not is_packed and queries > _FEW_QUERIES:
        if many and many.part_keys:
            return Ways(None, many, _divided(problem, many, queries, is_dealt=False))
        return many and Ways(many, None, Division(0, 0, 0, 0))
    is_dealt = not isinstance(plan, Attention) or (problem.has_tensor_cores and problem.columns > 128)
    few = _by_warps(problem, is_dealt=is_dealt) or _by_rows(problem, is_dealt=is_dealt)
    if not few:
        return None
    division = _divided(problem, few, _few_queries(plan, few) if is_packed else queries, is_dealt=is_dealt)
    return Ways(many if is_packed else None, few, division)
