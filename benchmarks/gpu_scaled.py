"""float8 `nn.linear` with `round_input` against `torch._scaled_mm`, both in graphs, rotating through 200 MB of weights.

python benchmarks/gpu_scaled.py

Our time includes rounding the bfloat16 activations. PyTorch is given them in float8 already.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from turns import seconds_each

import xnpy
from xnpy import Tensor, nn

KINDS = ("one", "rows", "squares")


def ours(x: Tensor, weights: list[Tensor], scale: Tensor) -> Callable[[], None]:
    def products() -> None:
        for weight in weights:
            nn.linear(x, weight, scale=scale, round_input=True)

    wanted = xnpy.astype(x, xnpy.float32) @ xnpy.astype(weights[0], xnpy.float32).mT
    got = xnpy.astype(nn.linear(x, weights[0], scale=scale, round_input=True), xnpy.float32)
    if not xnpy.std(got - wanted) < 0.04 * xnpy.std(wanted):
        raise SystemExit("the product is wrong, so nothing was timed")
    return xnpy.capture(products)


def theirs(m: int, weights: list[Any], kind: str) -> Callable[[], None]:
    (n, k), ones = weights[0].shape, functools.partial(torch.ones, device="cuda")
    # With a scale for each square, PyTorch takes rows only in fours.
    m += -m % 4 if kind == "squares" else 0
    x = torch.randn(m, k, device="cuda").to(weights[0].dtype)
    scales = {
        "one": (ones(()), ones(())),
        "rows": (ones(m, 1), ones(1, n)),
        "squares": (ones(k // 128, m).T, ones(n // 128, k // 128).T),
    }[kind]

    def products() -> None:
        for weight in weights:
            torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16)

    products()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        products()
    graph.operands = x, scales  # A graph holds only their addresses.
    return functools.partial(torch.cuda.CUDAGraph.replay, graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096))
    parser.add_argument("--rows", type=int, nargs="+", default=(1, 4, 16, 32, 64, 128, 256, 512, 1024, 4096))
    parser.add_argument("--scales", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device, (n, k) = xnpy.backend("cuda"), options.shape
    count = max(8, int(200e6 / (n * k)) + 1)
    floats = (xnpy.randn((n, k), seed=seed + 1, device=device) for seed in range(count))
    weights = [xnpy.astype(each, xnpy.float8_e4m3fn) for each in floats]
    peers = [torch.randn(n, k, device="cuda").to(torch.float8_e4m3fn) for _ in range(count)]
    print(device.description)
    for kind in options.scales:
        scale = xnpy.ones({"one": (), "rows": (n,), "squares": (n // 128, k // 128)}[kind], device=device)
        for m in options.rows:
            x = xnpy.randn((m, k), seed=0, dtype=xnpy.bfloat16, device=device)
            calls = ours(x, weights, scale), theirs(m, peers, kind)
            own, peer = (each / count * 1e6 for each in seconds_each(calls, torch.cuda.synchronize, options.rounds))
            print(f"scales: {kind:8} {m:5} rows {own:7.1f} us, PyTorch {peer:7.1f} us {peer / own:5.2f}x", flush=True)


if __name__ == "__main__":
    main()
