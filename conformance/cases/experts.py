"""Products with chosen experts."""

import dataclasses
from collections.abc import Iterator

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Literal, call, label, ordered, out
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.conformance.cases.layouts import holding, view
from xnpy.conformance.cases.quantized import packed_blocks
from xnpy.core.dtypes import FLOATS, INTEGERS, DType, bfloat16, float16, float32, int32, int64, uint64
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import ExpertGemm

# tokens, used, experts, n, k
_SIZES = (
    (3, 2, 4, 5, 7), (1, 1, 1, 1, 1), (1, 8, 16, 67, 64), (9, 2, 3, 33, 130), (40, 4, 8, 130, 72), (150, 2, 2, 264, 40),
)  # fmt: skip
_EMPTY = (0, 2, 3, 4, 8), (3, 0, 3, 4, 8), (3, 2, 3, 0, 8), (3, 2, 3, 4, 0)


def _ids(kind: str, experts: int) -> data.Data:
    last = experts - 1
    return {
        "even": data.integers(0, last),
        "one": data.values(last),
        # Most experts get a few ids or none, and one gets the rest.
        "skewed": data.sprinkled(data.integers(0, last), 0.8, last // 2),
    }[kind]


def routed(
    dtype: DType,
    sizes: Shape,
    *,
    shared: bool = True,
    weight: str = "dense",
    ids: str = "even",
    id_dtype: DType = int64,
    format: QuantFormat | None = None,
    shift: int = 0,
) -> Call:
    tokens, used, experts, n, k = sizes
    if format:
        layout = Layout((experts, n, packed_bytes(format, k)))
        stored = dataclasses.replace(packed_blocks(format, experts * n * k, data.normal(0.01)), shift=shift)
    else:
        # The upper half of each expert's rows, as where gate and up are stored together.
        half = Layout((experts, 2 * n, k)).narrow(1, n, n)
        layout = half if weight == "half" else view((experts, n, k), weight)
        stored = dataclasses.replace(holding(dtype, layout), shift=shift)
    plan = ExpertGemm((tokens, k) if shared else (tokens, used, k), (tokens, used), layout, format=format)
    buffers = out(dtype, plan.dst.size, shift), Buffer(dtype, plan.src.size, shift=shift), stored
    name = label(sizes, format or weight, shared=shared, ids=ids, id_dtype=id_dtype, shift=shift)
    return call("expert_gemm", dtype, name, *buffers, Buffer(id_dtype, tokens * used, _ids(ids, experts)), plan=plan)


def _quantized() -> Iterator[Call]:
    """One token, a few for each expert and many have kernels of their own."""
    for turn, format in enumerate(QUANT_FORMATS):
        k = 288 if BLOCK_FORMATS[format].block_values == 32 and turn % 2 else 256
        for step, sizes in enumerate(((1, 3, 4, 35, k), (10, 2, 3, 19, k), (70, 2, 2, 40, k))):
            yield routed((float32, bfloat16, float16)[(turn + step) % 3], sizes, format=format, shared=step != 1)
    for each in pairs(
        dtype=dtypes_among(FLOATS),
        sizes=((1, 2, 5, 7, 96), (5, 4, 30, 17, 64), (30, 2, 4, 33, 512), (300, 2, 3, 131, 256)),
        format=("q4_0", "q8_0"),
        shared=(True, False),
        ids=("even", "skewed"),
        shift=(0, 1),
    ):
        yield routed(**each)
    for format in ("q4_k", "mxfp4"):
        yield routed(bfloat16, (20, 4, 30, 17, 256), format=format)
        yield routed(bfloat16, (700, 2, 3, 130, 512), format=format, ids="skewed")


def cases() -> Iterator[Case]:
    yield routed(float32, (5, 2, 4, 6, 9))
    for each in pairs(
        dtype=dtypes_among(FLOATS),
        sizes=_SIZES,
        shared=(True, False),
        weight=("dense", "half", "transposed", "offset", "flipped"),
        ids=("even", "one", "skewed"),
        id_dtype=(int64, int32),
        shift=(0, 1),
    ):
        yield routed(**each)
    for id_dtype in ordered(INTEGERS):
        yield routed(float32, (4, 3, 5, 6, 16), id_dtype=id_dtype)
    for dtype in ordered(FLOATS):
        yield from (routed(dtype, sizes) for sizes in _EMPTY)
        # Several tiles on each axis with a ragged last one, more tiles than a card has processors, and many experts.
        for sizes in (200, 2, 2, 520, 328), (60, 4, 150, 8, 64), (2, 3, 4, 300, 2056), (700, 3, 2100, 3, 8):
            yield routed(dtype, sizes, ids="skewed" if sizes[2] == 2 else "even", shared=dtype.is_half)
    # Several tiles for each processor, some full and some nearly empty.
    yield routed(bfloat16, (600, 2, 300, 264, 8), ids="skewed")
    yield routed(float32, (35_001, 2, 3, 2, 2))
    yield from _quantized()
    plan = ExpertGemm((2, 2), (2, 2), Layout((3, 1, 2)))
    operands = (
        Buffer(float32, 4, data.ARANGE),
        Buffer(float32, 6, data.ARANGE),
        Buffer(int64, 4, data.values(2, 0, 1, 1)),
    )
    yield call(
        "expert_gemm", float32, "by-hand", out(float32, 4), *operands, plan=plan, literal=Literal([5, 1, 13, 13])
    )
    for tokens in (1, 90):
        for dtype, format in (float32, None), (bfloat16, None), (bfloat16, "q4_0"):
            good = routed(dtype, (tokens, 2, 3, 16, 256), format=format)  # type: ignore[arg-type]
            for id_dtype, bad in (int64, 3), (int32, -1), (int64, 2**32), (uint64, 2**63):
                arguments = *good.arguments[:3], Buffer(id_dtype, 2 * tokens, data.values(1, bad))
                name = f"expert_gemm/{dtype}/{label('bad-id', bad, format or 'dense', tokens=tokens)}"
                yield dataclasses.replace(good, id=name, arguments=arguments, raises=IndexError)
