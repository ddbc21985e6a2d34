"""Products with a quantized weight against PyTorch's in bfloat16, both in graphs, rotating through 200 MB of weights.

python benchmarks/gpu_quantized.py

Each cell is PyTorch's time over ours. Beside other formats, it is followed by the rate of bytes as a share of Q4_0's.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from turns import seconds_each

import xnpy
from xnpy import QuantFormat, QuantizedTensor, nn
from xnpy.conformance import data
from xnpy.core.formats import BLOCK_FORMATS, QUANT_FORMATS, packed_bytes

PRODUCTS = 16
"""In one graph, so that the gap between two graphs counts for little."""


def seeded_weight(format: QuantFormat, n: int, k: int) -> QuantizedTensor:
    """Random codes, with scales that keep the values below 1."""
    scales = data.normal(1e-3 if BLOCK_FORMATS[format].block_values == 32 else 3e-5)
    packed = data.blocks(format, scales).draw(np.random.default_rng(n), xnpy.uint8, packed_bytes(format, n * k))
    return QuantizedTensor(xnpy.asarray(packed.reshape(n, -1), device="cuda"), format)


def rotation(weight: Any, size: int, copy: Callable[[Any], Any]) -> list[Any]:
    """Whole turns through enough copies of a weight that none is still in L2 when its turn comes."""
    copies = [copy(weight) for _ in range(200_000_000 // size + 1)]
    return copies * -(-PRODUCTS // len(copies))


def ours(x: torch.Tensor, weights: list[QuantizedTensor]) -> Callable[[], None]:
    shared = xnpy.from_dlpack(x)

    def products() -> None:
        for weight in weights:
            nn.linear(shared, weight)

    wanted = x.float() @ torch.from_dlpack(weights[0].dequantize()).T
    if not (torch.from_dlpack(nn.linear(shared, weights[0])) - wanted).norm() < 0.015 * wanted.norm():
        raise SystemExit(f"the {weights[0].format} product is wrong, so nothing was timed")
    return xnpy.capture(products)


def theirs(x: torch.Tensor, weights: list[torch.Tensor]) -> Callable[[], None]:
    torch.nn.functional.linear(x, weights[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for weight in weights:
            torch.nn.functional.linear(x, weight)
    return functools.partial(torch.cuda.CUDAGraph.replay, graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096))
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 2, 4, 8, 16, 32, 64, 512, 4096))
    parser.add_argument("--formats", nargs="+", choices=QUANT_FORMATS, default=QUANT_FORMATS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    (n, k), formats = options.shape, options.formats
    sizes = [packed_bytes(format, n * k) for format in formats]
    peers = rotation(torch.randn(n, k, dtype=torch.bfloat16, device="cuda"), 2 * n * k, torch.clone)
    weights = [
        rotation(seeded_weight(format, n, k), size, lambda each: QuantizedTensor(each.packed.copy(), each.format))
        for format, size in zip(formats, sizes, strict=True)
    ]
    print(xnpy.backend("cuda").description)
    print(" rows  PyTorch", *(f"{format:>11}" for format in formats))
    for m in options.rows:
        x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        times = seconds_each(
            [theirs(x, peers), *(ours(x, each) for each in weights)], torch.cuda.synchronize, options.rounds
        )
        peer, *own = (seconds / len(each) for seconds, each in zip(times, (peers, *weights), strict=True))
        rates = {format: size / seconds for format, size, seconds in zip(formats, sizes, own, strict=True)}
        shares = [f"{rate / rates['q4_0']:.2f}" if "q4_0" in rates else "" for rate in rates.values()]
        cells = (f"{peer / seconds:6.2f} {share:4}" for seconds, share in zip(own, shares, strict=True))
        print(f"{m:5} {peer * 1e6:5.0f} us", *cells, flush=True)


if __name__ == "__main__":
    main()
