"""What a model server runs, each beside its yardstick: the copy rate, the dense op on the same work, or PyTorch.

python benchmarks/serving_ops.py --backend cuda --dtype bfloat16
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from peers import Peers, copy_rate, to_torch
from turns import seconds_each

import xnpy
from xnpy import Tensor, nn

CALLS = 8
"""In a replay, so that its launch counts for little."""
UNCACHED_BYTES = 256 << 20
"""Calls take turns on copies of their operands, until those are too large for a cache."""


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.peers, self.rounds = Peers(options.backend, options.dtype), options.rounds
        self.copy_rate, self.random = copy_rate(self.peers.peer, self.rounds), np.random.default_rng(0)
        self.shrink = 1 if self.peers.gpu else 8
        """The CPU gets less work."""

    def floats(self, *shape: int) -> Tensor:
        return xnpy.randn(
            shape, seed=int(self.random.integers(1 << 30)), dtype=self.peers.dtype, device=self.peers.device
        )

    def integers(self, values: Any) -> Tensor:
        return xnpy.asarray(np.asarray(values, np.int32), device=self.peers.device)

    def seconds(self, *sides: Sequence[Callable[[], object]]) -> list[float]:
        """For one call of each side, whose calls take turns."""
        count = CALLS // self.shrink

        def replay(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
            def run() -> None:
                for call in itertools.islice(itertools.cycle(calls), max(count, len(calls))):
                    call()

            return xnpy.capture(run)

        totals = seconds_each([replay(calls) for calls in sides], self.peers.wait, self.rounds)
        return [total / max(count, len(calls)) for total, calls in zip(totals, sides, strict=True)]

    def share(self, size: float, seconds: float) -> str:
        return f"{size / seconds / self.copy_rate:4.0%} of the copy rate"


def line(name: str, seconds: float, *remarks: str) -> str:
    return f"{name:58}{seconds * 1e6:10.1f} us  {', '.join(remarks)}"


def paged_decoding(bench: Bench) -> Iterator[str]:
    # sequences, shortest, longest, heads, kv_heads, dim, page size
    for batch, low, high, heads, kv_heads, dim, page in (
        (64, 128, 4096, 32, 8, 128, 16), (256, 32, 1024, 32, 8, 128, 16), (32, 4096, 4096, 32, 8, 128, 16),
        (8, 512, 16384, 32, 8, 128, 64), (1, 32768, 32768, 32, 8, 128, 256), (1, 2048, 2048, 32, 8, 128, 16),
        (48, 100, 3000, 28, 4, 128, 32), (100, 100, 3000, 32, 8, 64, 48), (24, 100, 2000, 32, 32, 96, 16),
        (32, 256, 4096, 16, 8, 256, 16), (64, 128, 8192, 16, 1, 128, 16),
    ):  # fmt: skip
        batch = -(-batch // bench.shrink)
        lengths, most = bench.random.integers(low, high + 1, batch), -(-high // page)
        size = 2 * int(lengths.sum()) * kv_heads * dim * bench.peers.dtype.itemsize
        q, kv_len, copies = (
            bench.floats(batch, heads, dim),
            bench.integers(lengths),
            min(UNCACHED_BYTES // size + 1, CALLS),
        )
        table, shape = (
            bench.integers(bench.random.permutation(batch * most).reshape(batch, most)),
            (batch, kv_heads, most * page, dim),
        )
        caches = [(bench.floats(*shape), bench.floats(*shape)) for _ in range(copies)]
        pages = [[xnpy.reshape(x, (-1, page, kv_heads, dim)) for x in pair] for pair in caches]
        paged, unpaged = bench.seconds(
            [functools.partial(nn.paged_attention, q, k, v, table, kv_len) for k, v in pages],
            [functools.partial(nn.attention, q[:, :, None], k, v, kv_len=kv_len) for k, v in caches],
        )
        name = f"paged decoding {batch} x {low}..{high}, {heads}/{kv_heads} x {dim}, pages of {page}"
        yield line(name, paged, bench.share(size, paged), f"{paged / unpaged:.2f} of the unpaged time")


def packed_prefill(bench: Bench) -> Iterator[str]:
    """The dense batch has equal lengths, and its time is scaled to the same number of scores."""
    for batch, low, high, heads, kv_heads, dim, causal in (
        (8, 2048, 2048, 32, 8, 128, True), (16, 256, 4096, 32, 8, 128, True), (64, 64, 1024, 32, 8, 128, True),
        (2, 8192, 16384, 32, 32, 128, True), (64, 100, 512, 12, 12, 64, False), (8, 512, 4096, 16, 8, 256, True),
    ):  # fmt: skip
        batch, low, high = (batch, low, high) if bench.peers.gpu else (min(batch, 8), low // 8, high // 8)
        lengths = bench.random.integers(low, high + 1, batch)
        steps, tokens = round(float(np.sqrt(np.mean(lengths**2.0)))), int(lengths.sum())
        starts, counts = bench.integers([0, *np.cumsum(lengths)]), (heads, kv_heads, kv_heads)
        q, k, v = (bench.floats(tokens, count, dim) for count in counts)
        dense = [xnpy.permute_dims(bench.floats(batch, steps, count, dim), (0, 2, 1, 3)) for count in counts]
        calls = [
            functools.partial(nn.packed_attention, q, k, v, starts, causal=causal),
            functools.partial(nn.attention, *dense, causal=causal),
        ]
        if causal:
            most = -(-high // 16)
            table = bench.integers(bench.random.permutation(batch * most).reshape(batch, most))
            pages = [bench.floats(batch * most, 16, kv_heads, dim) for _ in range(2)]
            calls.append(
                functools.partial(
                    nn.paged_attention, q, pages[0], pages[1], table, bench.integers(lengths), q_starts=starts
                )
            )
        packed, whole, *paged = bench.seconds(*([call] for call in calls))
        remarks = f"{packed / whole:.2f} of the dense time", *(f"{each / whole:.2f} in pages of 16" for each in paged)
        yield line(f"packed {batch} x {low}..{high}, {heads}/{kv_heads} x {dim}{', causal' * causal}", packed, *remarks)


def windows(bench: Bench) -> Iterator[str]:
    for heads, dim, queries in (32, 128, 16384), (16, 256, 16384), (32, 128, 1):
        batch, heads = (16 if queries == 1 else 1), heads // bench.shrink
        q, k, v = (bench.floats(batch, *shape, dim) for shape in ((heads, queries), *[(max(heads // 4, 1), 16384)] * 2))
        ways: list[dict[str, Any]] = [{"window": 1024}, {}, {"softcap": 50.0}]
        windowed, causal, capped = bench.seconds(
            *([functools.partial(nn.attention, q, k, v, causal=True, **way)] for way in ways)
        )
        name = f"window 1024 of 16384, {batch} x {heads} x {queries} x {dim}"
        yield line(name, windowed, f"{windowed / causal:.2f} of the causal time", f"a soft cap {capped / causal:.2f}")


def experts(bench: Bench) -> Iterator[str]:
    for count, used, n, k in (128, 8, 1536, 2048), (128, 8, 2048, 768), (32, 4, 2880, 2880), (8, 2, 14336, 4096):
        count, n = (count, n) if bench.peers.gpu else (max(count // 4, 8), min(n, 2048))
        plain = bench.floats(count, n, k)
        for weight in plain, xnpy.quantize(plain, "q4_0"):
            is_plain = isinstance(weight, Tensor)
            stored = weight if isinstance(weight, Tensor) else weight.packed
            first = plain[0] if is_plain else xnpy.QuantizedTensor(stored[0], "q4_0")
            for tokens in (1, 8, 64, 512, 4096)[: None if bench.peers.gpu else -1]:
                chosen = [
                    bench.random.random((tokens, count)).argsort()[:, :used] for _ in range(CALLS if tokens < 64 else 1)
                ]
                x, rows = bench.floats(tokens, k), bench.floats(tokens * used, k)
                routed, dense = bench.seconds(
                    [functools.partial(nn.expert_linear, x, weight, bench.integers(ids)) for ids in chosen],
                    [functools.partial(nn.linear, rows, first)],
                )
                size = np.mean([np.unique(ids).size for ids in chosen]) * stored.size / count * stored.dtype.itemsize
                name = f"experts {used} of {count}, {n} x {k}{'' if is_plain else ' q4_0'}, {tokens} tokens"
                yield line(name, routed, bench.share(size, routed), f"{dense / routed:.2f} of a dense product's speed")


def in_torch(logits: torch.Tensor, top_k: int = 0, top_p: float = 1.0, temperature: float = 1.0) -> torch.Tensor:
    if not temperature:
        return logits.argmax(-1)
    if not top_k and top_p == 1:
        return torch.multinomial(logits.softmax(-1), 1)
    ranked, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
    shares = (ranked / temperature).softmax(-1)
    return tokens.gather(1, torch.multinomial(shares * (shares.cumsum(-1) - shares < top_p), 1))


def sampling(bench: Bench) -> Iterator[str]:
    ways: list[dict[str, Any]] = [
        {"top_k": 50, "top_p": 0.9},
        {"top_k": 2000, "top_p": 0.9},
        {"top_p": 0.9},
        {},
        {"temperature": 0.0},
    ]
    for (rows, cols), way in itertools.product(((64, 150_000), (1, 128_256), (256, 32_001)), ways):
        logits = bench.floats(-(-rows // bench.shrink), cols) * 2
        (ours,) = bench.seconds([functools.partial(nn.sample, logits, seed=0, offset=i, **way) for i in range(CALLS)])
        peer = functools.partial(in_torch, to_torch(logits, bench.peers.peer).float(), **way)
        (theirs,) = seconds_each([peer], bench.peers.wait, 1)
        yield line(f"sample {logits.shape[0]} x {cols}, {way or 'all'}", ours, f"{theirs / ours:.1f}x eager PyTorch")


def main() -> None:
    parts = {each.__name__: each for each in (paged_decoding, packed_prefill, windows, experts, sampling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    bench = Bench(options)
    print(f"{bench.peers.device.description}; {options.dtype}; copy rate {bench.copy_rate / 1e9:.0f} GB/s")
    for name in options.only or parts:
        for text in parts[name](bench):
            print(text, flush=True)


if __name__ == "__main__":
    main()
