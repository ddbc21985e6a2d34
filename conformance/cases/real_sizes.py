"""The widths, positions and vocabularies of published models, which are no round numbers to a kernel."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, out, require, scenario
from xnpy.conformance.cases import formulas, indexing
from xnpy.conformance.cases.attention import attend, with_lengths
from xnpy.conformance.cases.choices import MODEL_DTYPES
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.fused import add_rms_norm, gated, rope_and_cache
from xnpy.conformance.cases.fused_products import fused
from xnpy.conformance.cases.gemm import gemm_plan, product
from xnpy.conformance.cases.layouts import holding, view
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.programs import program_call
from xnpy.conformance.cases.quantized import packed_product
from xnpy.conformance.cases.reductions import along_axis
from xnpy.conformance.cases.scaled import scaled_product
from xnpy.conformance.cases.strided_indexing import indexing_plan, strided_call
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType, bfloat16, float16, float32, int8, int32, int64, uint32
from xnpy.core.formats import QUANT_FORMATS
from xnpy.core.layout import Layout
from xnpy.core.plans import Gemm, Indexing, Rope

HEAD_WIDTHS: Final = (32, 40, 48, 64, 72, 80, 88, 96, 112, 128, 160, 192, 256)
_WIDTHS: Final = (384, 768, 1152, 1280, 1536, 2304, 2560, 2880, 3072, 3584, 5120, 7168, 8192, 12_288)
_INNER_WIDTHS: Final = (4864, 8960, 11_008, 13_824, 14_336, 18_944, 28_672)
_VOCABULARIES: Final = (30_522, 32_000, 50_257, 128_256, 151_936, 262_144)
_POSITIONS: Final = (2049, 8191, 32_769, 65_539, 131_071)
"""Positions past those that a float16, an int16 and a uint16 hold exactly."""
_SPEECH: Final[dict[str, dict[str, Any]]] = {
    "waveform": {"channels": (1, 32, 1), "size": (4000,), "kernel": (10,), "stride": 5},
    "frames": {"channels": (1, 40, 1), "size": (3000,), "kernel": (400,), "stride": 160, "bias": False},
    "mel": {"channels": (128, 16, 1), "size": (300,), "kernel": (3,), "stride": 2, "padding": 1},
    "positions": {"channels": (32, 32, 16), "size": (49,), "kernel": (128,), "padding": 64},
}


def _in_turn(turn: int) -> DType:
    return MODEL_DTYPES[turn % len(MODEL_DTYPES)]


def half_in_turn(turn: int) -> DType:
    return (bfloat16, float16)[turn % 2]


def rotation_at(
    op: str,
    dtype: DType,
    dim: int,
    steps: int,
    pos: int,
    on_device: DType | None = None,
    batch: int = 2,
    heads: int = 3,
) -> Call:
    """A rope from position `pos` on, which is a number, or with `on_device` a buffer of that dtype."""
    plan = Rope((batch, heads, steps, dim), table_rows=pos + steps)
    table = Buffer(dtype, plan.table_size, data.uniform(-1, 1))
    start = Buffer(on_device, batch, data.values(pos, pos // 2, pos // 3)) if on_device else pos
    name = label(plan.shape, pos=pos, on_device=on_device)
    return call(op, dtype, name, out(dtype, plan.size), Buffer(dtype, plan.size), table, table, plan=plan, pos=start)


def _heads() -> Iterator[Call]:
    for (turn, dim), dtype in itertools.product(enumerate(HEAD_WIDTHS), MODEL_DTYPES):
        group = (1, 2, 3, 4, 5, 6, 7, 8, 16)[turn % 9]
        yield attend(dtype, (2, 2 * group, 2, 1, 150, dim, dim), kv_len=int64, views="cache")
        yield attend(dtype, (1, group, 1, 5, 77, dim, dim), causal=True, views="cache")
        yield attend(dtype, (1, 2, 2, 77, 77, dim, dim), causal=turn % 2 == 0, views="by-step")
        for steps, op in itertools.product((1, 19), ("rope", "rope_i")):
            yield rotation_at(op, dtype, dim, steps, 3, int64 if steps == 1 else None)
            sizes, start = (2, 4, 2, steps, dim, dim), int64 if steps == 1 else 5
            yield rope_and_cache(dtype, label(sizes, op), sizes, start, "projected", op == "rope_i", "shared")
    for turn, (dim, steps) in enumerate(itertools.product((64, 80, 128), (530, 1030))):
        for dtype in MODEL_DTYPES if steps < 1000 else [_in_turn(turn + 1)]:
            yield attend(dtype, (1, 1, 1, steps, steps, dim, dim), causal=True)
    for dtype in MODEL_DTYPES:
        # Latent attention, whose values are narrower than its keys.
        yield attend(dtype, (1, 16, 1, 1, 200, 576, 512), kv_len=int64)
        yield attend(dtype, (1, 2, 2, 1, 200, 192, 128), kv_len=int64)


def _attend_to_a_long_cache(dtype: DType, queries: int, used: int) -> Call:
    """Only the keys around the last one in use have values, or an error of a few among so many would not show."""
    case = attend(dtype, (1, 2, 1, queries, used + 30, 8, 8), causal=True)
    dst, q, k, _, *others = with_lengths(case, data.values(used)).arguments
    late = data.computed("0 but near the last key in use", lambda i: (abs(i // 8 - used) < 25) * (i % 61.0))
    values = holding(dtype, case.options["plan"].v, late)
    return dataclasses.replace(case, id=f"{case.id},used={used}", arguments=(dst, q, k, values, *others))


def _late_positions() -> Iterator[Call]:
    for (turn, pos), dtype in itertools.product(enumerate(_POSITIONS), MODEL_DTYPES):
        dim = (128, 80, 16, 8, 4)[turn]
        for op, on_device in itertools.product(("rope", "rope_i"), (None, (int64, int32, uint32)[turn % 3])):
            yield rotation_at(op, dtype, dim, 1 if on_device else 3, pos, on_device)
        for start in (pos, Buffer(int64, 1, data.values(pos))):
            sizes, name = (1, 2, 1, 2, dim, 2), label(dim=dim, pos=pos, on_device=start is not pos)
            yield rope_and_cache(dtype, name, sizes, start, "dense", turn % 2 == 0, "shared", room=pos)
        scores = Buffer(dtype, 3 * (pos + 5))
        yield call(
            "apply_causality_mask", dtype, label(offset=pos), scores, batch=1, queries=3, keys=pos + 5, offset=pos
        )
        yield from (_attend_to_a_long_cache(dtype, queries, pos) for queries in (1, 20) if queries * pos < 1_500_000)
    for turn, dim in enumerate((64, 80, 96, 128)):
        yield attend(
            _in_turn(turn), (1, 4, 1, 1, 20_011 if dim < 96 else 10_007, dim, dim), kv_len=int32, views="cache"
        )
        yield rotation_at(("rope", "rope_i")[turn % 2], _in_turn(turn + 1), dim, 1, 40_000, int64)


def _widths() -> Iterator[Call]:
    off_centre = data.normal(2.0, 0.5)
    for (turn, cols), rows in itertools.product(enumerate(_WIDTHS), (1, 5)):
        for dtype in MODEL_DTYPES:
            for op in ("softmax", "rms_norm", "layer_norm"):
                yield row_op(op, dtype, label((rows, cols)), rows, cols, off_centre)
            yield add_rms_norm(dtype, (rows, cols), "rhs", (0, 0, 0))
        for dtype in (float32, half_in_turn(turn)):
            yield product(dtype, (1, rows, 24, cols), "dense", "transposed")
        yield program_call(formulas.layer_norm(float32), "", (rows, cols), "dense", "dense", "row")
    for (turn, cols), rows in itertools.product(enumerate(_INNER_WIDTHS), (1, 5)):
        dtype = _in_turn(turn + rows)
        yield gated(dtype, "silu", (rows, cols), "halves")
        yield product(dtype, (1, rows, 12, cols), "dense", "transposed")
        for format in QUANT_FORMATS:
            yield packed_product(format, float32 if format != "q4_k" else dtype, "{}", (rows, 3, cols))
        yield scaled_product(dtype, int8, (rows, 12, cols), "squares")


def _crowded(random: data.Random, dtype: DType, count: int) -> Array:
    return random.normal(0, 1, count) + 12 * (abs(np.arange(count) - count * 5 // 7) < 60)


def _vocabularies() -> Iterator[Call]:
    for turn, size in enumerate(_VOCABULARIES):
        dtype, line = _in_turn(turn), (2, size, 1)
        # The largest value lies at the very end of one row, and anywhere in the other.
        logits = data.Data(
            "logits", lambda random, _, count: random.normal(0, 3, count) + 20 * (np.arange(count) == count - 1)
        )
        for each in (float32, half_in_turn(turn)):
            yield row_op("softmax", each, label((2, size)), 2, size, logits)
            yield along_axis("reduce_argmax", each, label(line), line, logits)
            yield along_axis("arg_reduce", each, label(line), line, logits, kind="max")
            yield along_axis("reduce_max", each, label(line), line, logits)
            yield along_axis("top_k", each, label(line), line, logits, k=(1, 40, 50, 64)[turn % 4])
        # Related tokens have neighbouring ids, so the largest values may all lie in one part of the row.
        crowded = data.Data("logits with a crowd", _crowded)
        yield along_axis("top_k", dtype, label("crowded", size), (1, size, 1), crowded, k=(50, 64, 100)[turn % 3])
        yield along_axis("reduce_argmin", dtype, label(line), line, data.TYPICAL)
        yield along_axis("reduce_sum", dtype, label(line), line, data.uniform(0, 1 / size))
        yield along_axis("cumulative_sum", dtype, label(line), line, data.uniform(0, 2 / size))
        yield along_axis("sort", dtype, label(size), (1, size, 1), logits)
        ids = data.sprinkled(data.integers(0, size - 1), 0.2, size - 1, size - 2)
        for op in indexing.OPS:
            sizes = (1, size, 4, 33) if op.startswith("index") else (2, size, 1, 33)
            yield indexing.indexed(op, dtype, label(sizes), sizes, (int64, int32)[turn % 2], ids)
        for kind in ("gather", "set", "add"):
            yield strided_call(
                kind, dtype, label(size), indexing_plan((size, 4), 0, 33, "dense", "dense", "shared"), int64, ids
            )
        yield product(dtype, (1, 1 + turn % 2 * 2, size, 8), "dense", "transposed")
    for dtype, size in ((float32, 50_257), (bfloat16, 128_256)):
        yield packed_product("q8_0", dtype, "{}", (1, min(size, 65_600), 32))
        yield scaled_product(dtype, int8, (1, size, 16), "rows")
        yield fused(label(size), gemm_plan((1, 1, size, 16)), formulas.bias(dtype))
        yield program_call(formulas.masked_softmax(dtype), "", (2, size))


def _layers() -> Iterator[Call]:
    """Patches of vision transformers, large depthwise windows, and the front ends of speech models."""
    for turn, dtype in enumerate(MODEL_DTYPES):
        for side in (4, 14, 16, 32):
            patches: dict[str, Any] = {"channels": (3, 40, 1), "size": (3 * side, 4 * side), "kernel": (side, side)}
            yield convolve("conv2d", dtype, label("patches", side), **patches, stride=side, batch=1 + turn % 2)
        for side in (5, 7, 9, 13, 31):
            wide: dict[str, Any] = {"channels": (16, 16, 16), "size": (14, 14), "kernel": (side, side), "batch": 1}
            yield convolve("conv2d", dtype, label("depthwise", side), **wide, padding=side // 2)
        for name, layer in _SPEECH.items():
            yield convolve("conv1d", dtype, name, **layer, batch=1)


def _use_a_table(backend: Backend[Any], dtype: DType, random: data.Random, rows: int, width: int) -> None:
    ids, table = np.array([21_845, 21_847, 43_691, rows - 1]), backend.cst(dtype, value=0, count=rows * width)
    values = random.integers(-1, 2, (ids.size, width)).astype(dtype.numpy)
    for id, row in zip(ids.tolist(), values, strict=True):
        backend.upload(backend.slice(table, offset=id * width, count=width), row)
    shared, each = backend.from_numpy(ids), backend.from_numpy(ids.repeat(width))
    sizes = {"outer": 1, "dim": rows, "inner": width, "id_count": ids.size}
    plan = Indexing(Layout((rows, width)), Layout(values.shape), Layout((ids.size, 1)), axis=0)
    for op, given, options in (
        ("gather", each, sizes),
        ("index_select", shared, sizes),
        ("gather_strided", shared, {"plan": plan}),
    ):
        getattr(backend, op)(found := backend.cst(dtype, value=9, count=values.size), table, given, **options)
        require(np.array_equal(backend.to_numpy(found), values.ravel()), f"{op} gave other rows than {ids}")
    x, logits = np.arange(width) % 5 == 0, backend.alloc_uninit(dtype, count=rows)
    product = Gemm(Layout((1, 1, width)), view((1, width, rows), "transposed"))
    backend.gemm(logits, backend.from_numpy(x.astype(dtype.numpy)), table, plan=product)
    wanted = np.zeros(rows)
    wanted[ids] = values.astype(np.float64) @ x
    require(np.array_equal(backend.to_numpy(logits), wanted), "gemm gave wrong logits")


def _table_of_a_real_size(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """GPT-2's embeddings have more elements than a float32 can count. Rows are looked up, and multiplied as logits."""
    _use_a_table(backend, dtype, random, 50_257, 768)


def _table_of_many_rows(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """Qwen's embeddings have more rows than 16 bits can count. Rows are looked up, and multiplied as logits."""
    _use_a_table(backend, dtype, random, 151_936, 128)


def cases() -> Iterator[Case]:
    families = {
        "head": _heads,
        "position": _late_positions,
        "width": _widths,
        "vocabulary": _vocabularies,
        "layer": _layers,
    }
    for name, family in families.items():
        yield from (case.prefixed(f"real-{name}") for case in family())
    for dtype, table in itertools.product((bfloat16, float32), (_table_of_a_real_size, _table_of_many_rows)):
        yield scenario("gather_strided", dtype, table)
