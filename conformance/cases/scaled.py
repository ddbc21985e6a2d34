"""Products with a scaled weight."""

import math
from collections.abc import Iterator
from typing import Final

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, out
from xnpy.conformance.cases.choices import dtypes_among, pairs
from xnpy.core.dtypes import FLOATS, Array, DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8
from xnpy.core.layout import Shape
from xnpy.core.plans import ScaledGemm

_FLOATS: Final = dtypes_among(FLOATS)
_CODES: Final = (int8, float8_e4m3fn, float8_e5m2)
_BLOCKS: Final = {"one": None, "rows": (1, 2**40), "squares": (128, 128), "strips": (3, 256), "none": None}
# m, n, k. Each lies past some tile, at one row, a few, and many.
_SIZES: Final = (
    (1, 1, 1), (1, 67, 4099), (1, 264, 576), (3, 130, 272), (9, 33, 31), (20, 136, 384), (70, 257, 261),
    (200, 272, 640),
)  # fmt: skip

_SCALES: Final = data.uniform(-0.02, 0.05)
_POWERS: Final = data.Data("powers of two", lambda random, _, count: 2.0 ** random.integers(-9, -5, count))
"""A half type holds a code times one of these exactly, so the tolerance is that of float32."""


def _on_the_steps(codes: DType, k: int) -> data.Data:
    """Rows that rounding to `codes` does not change, so that the tolerance for that rounding can hide no fault."""

    def draw(random: data.Random, _: DType, count: int) -> Array:
        values = random.integers(-7, 8, (count // k, k)) * (16.0 if codes is int8 else 64.0)
        values[:, ::32] = 127 if codes is int8 else 448
        return np.ravel(values * 2.0 ** random.integers(-9, -5, (len(values), 1)))

    return data.Data("whole steps", draw)


def scaled_product(
    dtype: DType,
    weight: DType,
    sizes: Shape,
    block: str,
    *,
    name: str = "",
    scale: DType = float32,
    shift: int = 0,
    round_input: bool = False,
    values: data.Data = data.TYPICAL,
    codes: data.Data | None = None,
    scales: data.Data = _SCALES,
) -> Call:
    m, n, k = sizes
    plan = ScaledGemm(m, n, k, block=_BLOCKS[block], round_input=round_input)
    codes = codes or (data.integers(-128, 127) if weight is int8 else data.normal(60.0 if block != "none" else 2.0))
    operands = Buffer(dtype, m * k, values, shift), Buffer(weight, n * k, codes, 3 * shift)
    factors = None if block == "none" else Buffer(scale, plan.scales.size, scales, shift)
    name = label(
        *filter(None, [name]), sizes, weight=weight, block=block, scale=scale, shift=shift, round_input=round_input
    )
    return call("scaled_gemm", dtype, name, out(dtype, m * n, shift), *operands, factors, plan=plan)


def rounded_product(dtype: DType, weight: DType, sizes: Shape, block: str, scale: DType, shift: int = 0) -> Call:
    values = _on_the_steps(weight, sizes[2])
    options = {"scale": scale, "shift": shift, "values": values, "scales": _POWERS if dtype.is_half else _SCALES}
    return scaled_product(dtype, weight, sizes, block, name="whole-steps", round_input=True, **options)  # type: ignore[arg-type]


def _extremes(m: int, block: str) -> Iterator[Call]:
    sizes, positive = (m, 136, 256), data.uniform(0.5, 1)
    for weight in _CODES:
        for rounds in (False, True):
            # The codes' product is far past float16's range, and code * scale far below it.
            large, tiny = data.uniform(2e4, 6e4), data.uniform(1e-10, 2e-10)
            yield scaled_product(
                float16,
                weight,
                sizes,
                block,
                name="tiny-scales",
                round_input=rounds,
                values=large,
                codes=data.uniform(60, 120),
                scales=tiny,
            )
        small, huge = data.normal(1e-4), data.uniform(1e3, 2e3)
        yield scaled_product(float16, weight, sizes, block, name="huge-scales", values=small, scales=huge)
        nans = data.sprinkled(data.TYPICAL, 0.002, math.nan)
        yield scaled_product(bfloat16, weight, sizes, block, name="nan", round_input=True, values=nans)
        yield scaled_product(bfloat16, weight, sizes, block, name="zeros", round_input=True, values=data.values(0.0))
    # Positive terms, whose sum stalls if it is kept in few bits.
    yield scaled_product(
        bfloat16,
        float8_e4m3fn,
        (m, 16, 8192),
        block,
        name="positive",
        round_input=True,
        values=_on_the_steps(float8_e4m3fn, 8192),
        codes=positive,
        scales=_POWERS,
    )


def cases() -> Iterator[Case]:
    yield scaled_product(float32, float32, (3, 7, 40), "rows")
    for each in pairs(
        dtype=_FLOATS, weight=(*_CODES, None), sizes=_SIZES, block=list(_BLOCKS), scale=_FLOATS, shift=(0, 1)
    ):
        yield scaled_product(**each | {"weight": each["weight"] or each["dtype"]})
    for each in pairs(weight=(float16, bfloat16), sizes=_SIZES, block=("none", "rows", "squares"), shift=(0, 1)):
        yield scaled_product(float32, name="half-weight", **each)
    for each in pairs(dtype=(float16, bfloat16), weight=_CODES, sizes=_SIZES, block=("one", "rows", "squares")):
        yield scaled_product(name="exact", scales=_POWERS, **each)
    aligned = ((1, 264, 576), (20, 136, 384), (37, 256, 512), (64, 384, 640), (200, 272, 4112))
    for each in pairs(dtype=_FLOATS, weight=_CODES, sizes=aligned, block=list(_BLOCKS)[:4], scale=_FLOATS):
        yield rounded_product(**each)
    for block in ("rows", "squares"):
        yield rounded_product(bfloat16, float8_e4m3fn, (36, 16, 20_112), block, float32)
    # Results large enough to fill a GPU with tiles.
    yield rounded_product(float16, float8_e4m3fn, (515, 2824, 144), "rows", bfloat16)
    yield rounded_product(float32, float8_e5m2, (130, 11_000, 48), "one", float32)
    for weight in _CODES:
        yield rounded_product(bfloat16, weight, (40, 136, 256), "rows", float32, shift=1)
        yield rounded_product(bfloat16, weight, (40, 131, 250), "squares", float32)
        for m in (1, 40):
            yield scaled_product(float32, weight, (m, 136, 384), "rows", round_input=True)
            # One term in each sum, so that no code's value can hide.
            yield scaled_product(float32, weight, (m, 256, 1), "one", name="every-code", codes=data.BITS)
            specials = data.sprinkled(data.normal(60.0), 0.004, *[math.nan] * weight.is_float, 0.0)
            yield scaled_product(float32, weight, (m, 24, 160), "rows", name="specials", codes=specials)
    for m, block in ((1, "rows"), (1, "squares"), (40, "rows"), (40, "squares")):
        yield from _extremes(m, block)
    for sizes in ((0, 3, 4), (2, 0, 4), (2, 3, 0)):
        yield scaled_product(float32, int8, sizes, "rows")
    # More rows than one piece of an expanded weight has.
    yield scaled_product(bfloat16, int8, (33, 66_001, 144), "squares", scales=_POWERS)
    for sizes in ((400, 9, 32), (9, 600, 32)):
        yield scaled_product(float32, int8, sizes, "rows", name="oblong")
