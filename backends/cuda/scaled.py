"""Products with a scaled weight.

A few rows read it as it lies. More are multiplied in one byte by cuBLASLt if they may be rounded, and else the weight
is expanded for cuBLAS.
"""

import functools
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import cublas_lt
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.cublas_lt import ALIGNMENT, Problem, Product, Scaling
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import HALF_PRODUCTS_FROM, Device
from xnpy.backends.cuda.gemm import multiply, multiply_rows
from xnpy.backends.cuda.launch import BOTH, PACK_BYTES, Template, each, grid_for, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.core.accepting import accepts
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, bfloat16, float8_e4m3fn, float16, float32, float64, int8, int32
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import ScaledGemm
from xnpy.core.rules.scaled import CODES, WEIGHT_DTYPES

_DTYPES: Final = (float16, bfloat16, float32)
_NAMES: Final = [dtype.name for dtype in _DTYPES]
_EXPAND: Final = Template(
    "scaled.cu", "expand", [(x.name, w.name) for x in _DTYPES for w in DType if w in WEIGHT_DTYPES[x]]
)
_SCALE_SUMS: Final = Template("scaled.cu", "scale_sums", each(_NAMES, ["float32", "int32"]))
_ROUND_ROWS: Final = Template(
    "scaled.cu", "round_rows", [*each([False], _NAMES, ["int8"]), *each(BOTH, _NAMES, ["float8_e4m3fn"])]
)
_HALF_TILES: Final = (1, 8, 16), (2, 16, 12), (2, 32, 8)
_CODE_TILES: Final = {float16: _HALF_TILES, bfloat16: _HALF_TILES, float32: _HALF_TILES[:2]}
"""The strips of 16 rows and the tokens that a block of `multiply_codes` may take, and the warps on an SM."""
_MULTIPLY_CODES: Final = Template(
    "scaled_few.cu",
    "multiply_codes",
    [(x.name, w.name, *tile) for x in _DTYPES for w in DType if w in CODES for tile in _CODE_TILES[x]],
    shared_varies=True,
)
_STRETCH: Final = constant("scaled_few.cu", "STRETCH")
_SCALES, _ROUNDING = Struct("scales.cuh", "Scales"), Struct("scaled.cu", "Rounding")
_WINDOWS_TO_EXPAND, _SQUARE = constant("scaled.cu", "WINDOWS_TO_EXPAND"), constant("scaled.cu", "SQUARE")
_CODES_AT_ONCE, _MOST_THREADS = constant("scaled.cu", "CODES_AT_ONCE"), constant("scaled.cu", "MOST_ROUNDING_THREADS")

_FEW_VECTORS: Final = 16
"""Up to this many rows, reading a half weight for each is faster than expanding it."""
_FEW_TOKENS: Final = {float16: 128, bfloat16: 128, float32: 256}
"""Up to this many rows, `multiply_codes` is faster than expanding the weight."""
_FEW_TO_ROUND: Final = 16
"""Up to this many, it is faster than rounding the rows for cuBLASLt."""
_PANEL_BYTES: Final = 1 << 24
"""How much of a weight is expanded at a time: it should still be in L2 when cuBLAS reads it."""
_LONGEST_ROW: Final = 1 << 26
"""`multiply_codes` counts the scales, and the elements of a block's rows, in 32 bits."""
_LONGEST_INT32_SUM: Final = 2**31 // (127 * 128)


def _scales_of(scale: CudaStorage | None, plan: ScaledGemm) -> Slots:
    """The kernels' `Scales`."""
    return _SCALES.of(
        values=scale.byte_offset if scale else 0,
        precision=scale.dtype.precision if scale else 0,
        block_rows=plan.block_rows,
        block_cols=plan.block_cols,
        across=plan.scales.shape[1],
    )


class _InBytes(NamedTuple):
    problem: Problem
    product: Product


@functools.lru_cache(maxsize=CACHE_SIZE)
def _in_bytes(device: Device, plan: ScaledGemm, dtype: DType, codes: DType) -> _InBytes | None:
    """The best way in which the library can multiply the rounded input on this card, if there is any."""
    m, n, k = plan.m, plan.n, plan.k
    if k % ALIGNMENT or n * dtype.itemsize % ALIGNMENT:
        return None
    # The library cannot multiply e5m2 by itself.
    operands = int8 if codes is int8 else float8_e4m3fn, codes
    if plan.block_cols < k:
        are_squares = codes is not int8 and (plan.block_rows == n or plan.block_rows % _SQUARE == 0)
        problems = [Problem(m + -m % 4, n, k, dtype, *operands, Scaling.squares)] * are_squares
    elif codes is int8:
        problems = [Problem(m, n, k, int32, *operands, Scaling.none)] * (k <= _LONGEST_INT32_SUM)
    else:
        # The library scales rows only in tiles of 128 by 128. Unless those fill the card, a pass of our own is faster.
        fills_the_card = m > 64 and m * n >= 0.6 * 128 * 128 * device.processors
        problems = [Problem(m, n, k, dtype, *operands, Scaling.rows)] * fills_the_card
        problems += [Problem(m, n, k, float32, *operands, Scaling.none)]
    for problem in problems:
        if product := cublas_lt.product_for(device, problem):
            return _InBytes(problem, product)
    return None


@functools.lru_cache(maxsize=CACHE_SIZE)
def _for_few_tokens(device: Device, plan: ScaledGemm, dtype: DType) -> tuple[tuple[int, int, int], Grid] | None:
    """The tile and the grid of `multiply_codes`, if it suits."""
    fits = plan.k % PACK_BYTES == 0 and max(plan.k, plan.scales.size) < _LONGEST_ROW
    if not fits or plan.m > _FEW_TOKENS[dtype] or device.capability < HALF_PRODUCTS_FROM:
        return None
    tiles = _CODE_TILES[dtype]
    tile = strips, tokens, most_warps = next((tile for tile in tiles if plan.m <= tile[1]), tiles[-1])
    blocks = -(-plan.m // tokens) * -(-plan.n // (16 * strips))
    warps = min(max(most_warps // -(-blocks // device.processors), 2), -(-plan.k // _STRETCH))
    return tile, grid_of(blocks, 32, warps, shared=warps * 16 * strips * tokens * 4)


class ScaledOps(CudaOps):
    @override
    @accepts(when=lambda dst: dst.dtype is not float64)
    def scaled_gemm(
        self,
        dst: CudaStorage,
        src: CudaStorage,
        weight: CudaStorage,
        scale: CudaStorage | None = None,
        /,
        *,
        plan: ScaledGemm,
    ) -> None:
        are_vectors = scale is None and weight.dtype.is_half and plan.m <= _FEW_VECTORS
        if are_vectors and multiply_rows(self, dst, src, weight, plan.m, plan.n, plan.k):
            return
        are_aligned = (dst.byte_offset | src.byte_offset | weight.byte_offset) % ALIGNMENT == 0
        device, scales, has_codes = self._stream.device, _scales_of(scale, plan), weight.dtype in CODES and are_aligned
        way = (
            _in_bytes(device, plan, dst.dtype, weight.dtype)
            if has_codes and plan.round_input and plan.m > _FEW_TO_ROUND
            else None
        )
        if way:
            self._multiply_rounded(dst, src, weight, scales, plan.m, way)
        elif has_codes and (few := _for_few_tokens(device, plan, dst.dtype)):
            _MULTIPLY_CODES.launch(
                self._stream,
                (NAMES[dst.dtype], NAMES[weight.dtype], *few[0]),
                few[1],
                dst=dst.byte_offset,
                src=src.byte_offset,
                weight=weight.byte_offset,
                m=plan.m,
                n=plan.n,
                k=plan.k,
                is_settled=self._stream.is_settled(weight),
                scales=scales,
            )
        else:
            self._multiply_expanded(dst, src, weight, scales, plan)

    def _multiply_rounded(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, scales: Slots, m: int, way: _InBytes
    ) -> None:
        stream, (padded_m, n, k, sums_dtype, codes_dtype, _, scaling, *_) = self._stream, way.problem
        by_squares = scaling is Scaling.squares
        down, across = (-(-n // _SQUARE), -(-k // _SQUARE)) if by_squares else (n, 1)
        padded_across = across + -across % 4 if by_squares else 1
        codes = self.alloc_uninit(codes_dtype, count=padded_m * k)
        steps = self.alloc_uninit(float32, count=padded_m * across)
        factors = self.alloc_uninit(float32, count=down * padded_across)
        threads = min(32 * -(-k // (32 * _CODES_AT_ONCE)), _MOST_THREADS)
        _ROUND_ROWS.launch(
            stream,
            (by_squares, NAMES[src.dtype], NAMES[codes_dtype]),
            grid_of(padded_m + -(-factors.length // threads), threads),
            codes=codes.byte_offset,
            steps=steps.byte_offset,
            factors=factors.byte_offset,
            src=src.byte_offset,
            plan=_ROUNDING.of(
                m=m, padded_m=padded_m, k=k, factors=factors.length, factors_across=padded_across, scales=scales
            ),
        )
        is_direct = scaling is not Scaling.none and padded_m == m
        sums = dst if is_direct else self.alloc_uninit(sums_dtype, count=padded_m * n)
        addresses = (each.byte_offset for each in (sums, codes, weight, steps, factors))
        stream.submit(stream.cublas.with_workspace, way.product.run, *addresses)
        if scaling is Scaling.none:
            self._scale_sums(dst, sums, steps, factors, m, n)
        elif not is_direct:
            self.copy(dst, sums, count=m * n)

    def _multiply_expanded(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, scales: Slots, plan: ScaledGemm
    ) -> None:
        m, n, k, dtype = plan.m, plan.n, plan.k, dst.dtype
        step = min(n, max(_PANEL_BYTES // (k * dtype.itemsize) & -128, 128))
        panel = self.alloc_uninit(dtype, count=step * k)
        # For float16 the kernel takes a unit out of each row, which goes back into the float32 sums.
        units = self.alloc_uninit(float32, count=n) if dtype is float16 else None
        sums = self.alloc_uninit(float32, count=m * n) if units else dst
        stretches = -(-k * dtype.itemsize // (32 * _WINDOWS_TO_EXPAND * PACK_BYTES))
        for top in range(0, n, step):
            rows = min(step, n - top)
            _EXPAND.launch(
                self._stream,
                (NAMES[dtype], NAMES[weight.dtype]),
                grid_for(32 * rows * stretches),
                panel=panel.byte_offset,
                units=units.byte_offset if units else 0,
                weight=weight.byte_offset,
                top=top,
                rows=rows,
                k=k,
                stretches=stretches,
                scales=scales,
            )
            columns = View.dense(self, panel, 1, rows, k).permute(0, 2, 1)
            multiply(
                self, View.dense(self, sums, 1, m, n).narrow(2, top, rows), View.dense(self, src, 1, m, k), columns
            )
        if units:
            self._scale_sums(dst, sums, None, units, m, n)

    def _scale_sums(
        self, dst: CudaStorage, sums: CudaStorage, of_rows: CudaStorage | None, of_columns: CudaStorage, m: int, n: int
    ) -> None:
        windows = -(-n * sums.dtype.itemsize // PACK_BYTES)
        _SCALE_SUMS.launch(
            self._stream,
            (NAMES[dst.dtype], NAMES[sums.dtype]),
            grid_for(m * windows),
            dst=dst.byte_offset,
            sums=sums.byte_offset,
            of_rows=of_rows.byte_offset if of_rows else 0,
            of_columns=of_columns.byte_offset,
            m=m,
            n=n,
            windows=windows,
        )
