"""Attention for many queries against PyTorch's fastest kernel for the same call, both in graphs.

python benchmarks/gpu_attention.py
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from peers import Peers, to_torch
from turns import seconds_each

import xnpy
from xnpy import Tensor, nn

CALLS = 8
"""In a graph, so that its launch counts for little."""


class Row(NamedTuple):
    batch: int
    heads: int
    steps: int
    dim: int
    mask: str = "none"


ROWS = (
    Row(4, 32, 4096, 128, "causal"),
    Row(1, 32, 16384, 128, "causal"),
    Row(3, 28, 1333, 128, "causal"),
    Row(1, 32, 512, 128, "causal"),
    Row(4, 16, 4096, 256, "causal"),
    Row(4, 16, 2048, 192, "causal"),
    Row(4, 32, 2048, 80, "causal"),
    Row(4, 32, 4096, 64, "causal"),
    Row(1, 24, 4608, 128),
    Row(8, 20, 1500, 64),
    Row(2, 8, 4096, 40),
    Row(64, 12, 197, 64),
    Row(32, 16, 257, 80),
    Row(256, 12, 32, 32),
    Row(64, 12, 128, 64, "padding"),
    Row(32, 12, 512, 64, "padding"),
    Row(8, 32, 1024, 128, "padding"),
    Row(32, 12, 512, 64, "bool"),
    Row(4, 32, 2048, 128, "bool"),
    Row(16, 12, 512, 64, "additive"),
    Row(512, 6, 49, 32, "additive"),
)


def mask_of(peers: Peers, row: Row) -> Tensor | None:
    """Padding is the same for all queries, a bool mask for all heads, and an additive one for the whole batch."""
    batch, heads, steps, _, kind = row
    random = np.random.default_rng(0)
    if kind == "additive":
        return xnpy.randn((1, heads, steps, steps), seed=3, dtype=peers.dtype, device=peers.device)
    if kind == "padding":
        lengths = random.integers(steps // 2, steps, (batch, 1, 1, 1))
        return xnpy.asarray(np.arange(steps) < lengths, device=peers.device)
    return xnpy.asarray(random.random((batch, 1, steps, steps)) < 0.9, device=peers.device) if kind == "bool" else None


def repeated(call: Callable[[], object]) -> None:
    for _ in range(CALLS):
        call()


def measure(peers: Peers, row: Row, rounds: int) -> list[float]:
    """xnpy's seconds and PyTorch's."""
    operands = [xnpy.randn(row[:4], seed=seed, dtype=peers.dtype, device=peers.device) for seed in range(3)]
    mask, causal = mask_of(peers, row), row.mask == "causal"
    ours = functools.partial(nn.attention, operands[0], operands[1], operands[2], mask, causal=causal)
    q, k, v = (to_torch(x, peers.peer) for x in operands)
    peer_mask = None if mask is None else to_torch(mask, peers.peer)
    theirs = functools.partial(F.scaled_dot_product_attention, q, k, v, peer_mask, is_causal=causal)
    got, wanted = to_torch(ours(), peers.peer).float(), theirs().float()
    if not (got - wanted).norm() <= max(2.0 ** (1 - peers.dtype.precision), 1e-4) * wanted.norm():
        raise SystemExit(f"{row}: the results differ, so nothing was timed")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        repeated(theirs)
    replays = [xnpy.capture(lambda: repeated(ours)), graph.replay]
    return [seconds / CALLS for seconds in seconds_each(replays, peers.wait, rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    peers = Peers("cuda", options.dtype)
    print(f"{peers.device.description}; {options.dtype}; torch {torch.__version__}")
    for row in ROWS:
        ours, theirs = measure(peers, row, options.rounds)
        print(f"{'x'.join(map(str, row[:4])):18}{row.mask:10}{ours * 1e6:8.1f} us {theirs / ours:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
