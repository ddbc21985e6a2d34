"""Time the CPU's products. Results are checked first.

Mat-vecs are set against the read bandwidth, gemms against float32, and each block format against bfloat16 at each
number of rows.

python benchmarks/cpu_products.py
"""

import argparse
import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from turns import medians, rate

import xnpy
from xnpy import QuantFormat, Tensor, nn
from xnpy.backends.cpu import CpuBackend
from xnpy.conformance import data
from xnpy.core.formats import QUANT_FORMATS, packed_bytes

FORMATS: dict[str, QuantFormat] = {format: format for format in QUANT_FORMATS}
KINDS = ("float32", "bfloat16", "float16", "q8_0", "q4_0")
MAT_VECS = ((14336, 4096), (49152, 576))
"""n, k"""
GEMMS = ((512, 576, 576), (512, 3072, 576), (512, 576, 1536), (64, 4096, 4096), (2048, 2048, 2048))
"""m, n, k"""
ROWS, SWEPT = (1, 2, 4, 5, 8, 16, 32, 64, 512), (4096, 2048)
"""m, and n and k"""


def operands(kind: str, m: int, n: int, k: int) -> tuple[Tensor, nn.Weight]:
    """Activations and a weight, whose product has been checked. A quantized weight meets float32."""
    dtype = xnpy.float32 if kind in FORMATS else xnpy.DType[kind]
    x = xnpy.randn((m, k), dtype=dtype)
    weight: nn.Weight
    if format := FORMATS.get(kind):
        packed = data.blocks(format, data.normal(0.01)).draw(
            np.random.default_rng(1), xnpy.uint8, packed_bytes(format, n * k)
        )
        weight = xnpy.QuantizedTensor(xnpy.asarray(packed.reshape(n, -1)), format)
        values = weight.dequantize()
    else:
        weight = values = xnpy.randn((n, k), seed=1, dtype=dtype)
    # A sample of the rows keeps the reference quick.
    step = 1 + m // 8
    left, right, result = (
        xnpy.astype(each, xnpy.float32).numpy() for each in (x[::step], values, nn.linear(x, weight)[::step])
    )
    wanted = np.einsum("mk,nk->mn", left, right)
    error = np.linalg.norm(result - wanted) / np.linalg.norm(wanted)
    if not error < (0.01 if kind in FORMATS else max(2.0**-dtype.precision, 1e-5)):
        raise SystemExit(f"{kind} {m}x{n}x{k}: the results differ by {error:.1e}, so nothing was timed")
    return x, weight


def copies(weight: nn.Weight, total: int) -> tuple[list[nn.Weight], int]:
    """Enough of them to take `total` bytes or more, and the bytes of one."""
    stored = weight if isinstance(weight, Tensor) else weight.packed
    size = stored.size * stored.dtype.itemsize
    fresh = (stored.copy() for _ in range(-(-total // size)))
    return [each if isinstance(weight, Tensor) else xnpy.QuantizedTensor(each, weight.format) for each in fresh], size


def mat_vec(kind: str, n: int, k: int, total: int) -> Callable[[], float]:
    """A trial in bytes a second."""
    x, weight = operands(kind, 1, n, k)
    weights, size = copies(weight, total)
    return lambda: rate(size * len(weights), lambda: [nn.linear(x, each) for each in weights])


def sweep(kind: str, total: int) -> list[Callable[[], float]]:
    """A trial for each of `ROWS`, in products a second. No weight comes round again while it is in the cache."""
    x, weight = operands(kind, ROWS[-1], *SWEPT)
    weights = itertools.cycle(copies(weight, total)[0])

    def trial(m: int) -> float:
        rows, count = x[:m], 1 + 64 // (m + 4)
        return rate(count, lambda: [nn.linear(rows, next(weights)) for _ in range(count)])

    return [functools.partial(trial, m) for m in ROWS]


def gemm(kind: str, m: int, n: int, k: int) -> Callable[[], float]:
    """A trial in floating-point operations a second."""
    product, flops = functools.partial(nn.linear, *operands(kind, m, n, k)), 2 * m * n * k
    repeats = 1 + 4 * 10**9 // flops
    return lambda: rate(flops * repeats, lambda: sum(product().size for _ in range(repeats)))


def readers(total: int) -> list[Callable[[], float]]:
    """Trials that only read memory, in bytes a second. The best of them counts as the bandwidth."""
    block = xnpy.ones((total >> 18, 1 << 16))
    reads = functools.partial(xnpy.sum, block, axis=1), functools.partial(xnpy.max, block, axis=1)
    return [functools.partial(rate, 4 * block.size, read) for read in reads]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["mat-vec", "gemm", "rows"])
    parser.add_argument(
        "--format", action="append", choices=FORMATS, help="sweep the rows of only this one; may repeat"
    )
    parser.add_argument("--megabytes", type=int, default=512, help="of weights to go through; more than the cache")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    device, total = CpuBackend().description, options.megabytes << 20
    print(device if options.only == "rows" else f"{device}\n{'':28}" + "".join(f"{kind:>14}" for kind in KINDS))
    results: list[dict[str, Any]] = []

    def report(op: str, shape: tuple[int, ...], rates: list[float], base: float, note: str) -> None:
        results.append({"op": op, "shape": shape, "rates": dict(zip(KINDS, rates, strict=True)), "base": base})
        cells = "".join(f"{each / 1e9:8.1f} {each / base:5.0%}" for each in rates)
        print(f"{op:8}{'x'.join(map(str, shape)):20}{cells}   {note}", flush=True)

    for n, k in MAT_VECS if options.only in (None, "mat-vec") else ():
        rates = medians([*(mat_vec(kind, n, k, total) for kind in KINDS), *readers(total)], options.rounds)
        bandwidth = max(rates[len(KINDS) :])
        report("mat-vec", (n, k), rates[: len(KINDS)], bandwidth, f"GB/s, of {bandwidth / 1e9:.1f} read")
    for shape in GEMMS if options.only in (None, "gemm") else ():
        rates = medians([gemm(kind, *shape) for kind in KINDS], options.rounds)
        report("gemm", shape, rates, rates[0], "GFLOP/s, of float32")
    if options.only in (None, "rows"):
        print(f"bfloat16's time over each format's\n{'rows':8}" + "".join(f"{m:7}" for m in ROWS))
        bases = sweep("bfloat16", total)
        for kind in options.format or FORMATS:
            pairs = [medians(pair, options.rounds) for pair in zip(sweep(kind, total), bases, strict=True)]
            results.append({"op": "rows", "format": kind, "rates": dict(zip(ROWS, pairs, strict=True))})
            print(f"{kind:8}" + "".join(f"{ours / base:7.1f}" for ours, base in pairs), flush=True)
    if options.json:
        options.json.write_text(json.dumps({"device": device, "results": results}, indent=1))


if __name__ == "__main__":
    main()
