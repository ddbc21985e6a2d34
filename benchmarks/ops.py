"""Time ops beside PyTorch in one run, through the Tensor API with allocation included. Results are checked first.

python benchmarks/ops.py --backend cpu --dtype float32
"""

import argparse
import functools
import json
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peers import Peers, copy_rate, to_torch
from turns import seconds_each

import xnpy
from xnpy import nn

Function = Callable[..., Any]


@dataclass(frozen=True)
class Row:
    """One op on random inputs of `shapes`. A row with `flops` is bound by arithmetic, and any other by memory."""

    name: str
    shapes: list[tuple[int, ...]]
    ours: Function
    theirs: Function
    flops: float = 0
    ids: int = 0
    """If set, a last input holds this many ids into the first input's rows."""


def _torch_rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    u, v = x.chunk(2, dim=-1)
    return torch.cat([u * cos - v * sin, u * sin + v * cos], dim=-1)


def _convolution(op: str, x: tuple[int, ...], weight: tuple[int, ...], **options: int) -> Row:
    positions = math.prod(x[2:]) / (1 if "transpose" in op else options.get("stride", 1) ** (len(x) - 2))
    name, flops = ("depthwise ", 0.0) if "groups" in options else ("", 2 * x[0] * positions * math.prod(weight))
    ours, theirs = (functools.partial(getattr(module, op), **options) for module in (nn, F))
    return Row(name + op, [x, weight], ours, theirs, flops)


def _attention(name: str, q: tuple[int, ...], kv: tuple[int, ...]) -> Row:
    causal = q[2] > 1
    theirs = functools.partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=q[1] != kv[1])
    return Row(
        name, [q, kv, kv], functools.partial(nn.attention, causal=causal), theirs, 2 * math.prod(q) * kv[2] * causal
    )


def rows(gpu: bool) -> Iterator[Row]:
    """The operands are larger than the device's cache."""
    height = 16384 if gpu else 2048
    square, narrow, odd = (height, 4096), (height * 32, 128), (height, 3583)
    for shape in (square, narrow, odd, (height // 32, 131072)):
        yield Row("softmax", [shape], nn.softmax, lambda x: F.softmax(x, -1))
    for shape in (square, narrow, odd):
        yield Row("rms_norm", [shape, shape[1:]], nn.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5))
        yield Row(
            "layer_norm", [shape, shape[1:], shape[1:]], nn.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b)
        )
    if gpu:
        yield Row(
            "softmax, offset view",
            [(math.prod(square) + 1,)],
            lambda x: nn.softmax(xnpy.reshape(x[1:], square)),
            lambda x: F.softmax(x[1:].view(square), -1),
        )
    yield Row("gelu", [square], nn.gelu, F.gelu)
    yield Row("silu", [square], nn.silu, F.silu)
    yield Row("add", [square, square], xnpy.add, torch.add)
    for shape in (square, odd):
        yield Row("broadcast add", [shape, shape[1:]], xnpy.add, torch.add)
    yield Row("rope", [(height // 2048, 32, 2048, 128), (2048, 64), (2048, 64)], nn.rope, _torch_rope)
    yield Row("sum, last axis", [square], lambda x: xnpy.sum(x, axis=1), lambda x: x.sum(1))
    yield Row("sum, first axis", [square], lambda x: xnpy.sum(x, axis=0), lambda x: x.sum(0))
    yield Row("argmax", [square], lambda x: xnpy.argmax(x, axis=1), lambda x: x.argmax(1))
    for shape in (square, odd, odd[::-1]) if gpu else (square,):
        yield Row("transpose", [shape], lambda x: xnpy.contiguous(x.mT), lambda x: x.mT.contiguous())
    yield Row(
        "index_select", [square], lambda x, i: xnpy.take(x, i, axis=0), lambda x, i: x.index_select(0, i), ids=height
    )
    for k in (4096, 3583) if gpu else (4096,):
        yield Row("mat-vec", [(1, k), (14336, k)], nn.linear, F.linear)
    for side in (8192,) if gpu else (512, 2048):
        yield Row("gemm", [(side, side)] * 2, nn.linear, F.linear, 2 * side**3)
    batch = 32 if gpu else 1
    yield _convolution("conv1d", (batch, 256, 4096), (256, 256, 3), padding=1)
    yield _convolution("conv1d", (min(batch, 8), 512, 4096), (512, 1, 7), padding=3, groups=512)
    yield _convolution("conv_transpose1d", (batch, 256, 4096 if gpu else 1024), (256, 128, 8), stride=4)
    yield _convolution("conv2d", (4 * batch, 128, 56, 56), (128, 128, 3, 3), padding=1)
    yield _convolution(
        "conv_transpose2d", (batch * (12 if gpu else 4), 128, 28, 28), (128, 64, 4, 4), stride=2, padding=1
    )
    prefill = (4, 32, 4096, 128) if gpu else (1, 8, 1024, 64)
    yield _attention("attention, prefill", prefill, prefill)
    if gpu:
        yield _attention("attention, prefill", (4, 16, 4096, 256), (4, 16, 4096, 256))
    yield _attention("attention, decode", (1, 32, 1, 128), (1, 8, 65536 if gpu else 8192, 128))


class Bench(Peers):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options.backend, options.dtype)
        # Rows share code objects, and past this limit torch.compile would run eagerly without a word.
        torch._dynamo.config.recompile_limit = 1000
        self.options, self.copy_rate = options, copy_rate(self.peer, options.rounds)

    def measure(self, row: Row) -> dict[str, Any]:
        ours = [
            xnpy.randn(shape, seed=seed, dtype=self.dtype, device=self.device) for seed, shape in enumerate(row.shapes)
        ]
        if row.ids:
            ours.append(xnpy.asarray(torch.randperm(row.ids).numpy(), device=self.device))
        theirs = [to_torch(x, self.peer) for x in ours]
        result = row.ours(*ours)
        # On a CPU the peer is checked in float32, as its half kernels round at every step.
        wanted = row.theirs(*(x.float() if x.is_floating_point() and not self.gpu else x for x in theirs)).double()
        error = float((to_torch(result, self.peer).double() - wanted).norm() / wanted.norm())
        if not error < max(2.0 ** (2 - self.dtype.precision), 1e-5):
            raise SystemExit(f"{row.name} {row.shapes}: the results differ by {error:.1e}, so nothing was timed")
        functions = [row.theirs]
        if self.options.compile and not row.flops:
            functions.append(torch.compile(row.theirs, dynamic=False))
        calls = [functools.partial(row.ours, *ours), *(functools.partial(function, *theirs) for function in functions)]
        times = dict(
            zip(("xnpy", "eager", "compiled"), seconds_each(calls, self.wait, self.options.rounds), strict=False)
        )
        moved = sum(x.size * x.dtype.itemsize for x in (*ours, result))
        return {
            "op": row.name,
            "shape": max(row.shapes, key=math.prod),
            "flops": row.flops,
            "bytes": moved,
            "seconds": times,
        }

    def line(self, result: dict[str, Any]) -> str:
        times = result["seconds"]
        rates = [
            f"{result['flops'] / each / 1e12:.3g} TFLOP/s"
            if result["flops"]
            else f"{result['bytes'] / each / self.copy_rate:.0%}"
            for each in times.values()
        ]
        head = f"{result['op']:20} {'x'.join(map(str, result['shape'])):17} {times['xnpy'] * 1e6:9.0f} us"
        return f"{head} {times['eager'] / times['xnpy']:6.2f}x" + "".join(f" {rate:>14}" for rate in rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument(
        "-k", dest="keywords", action="append", help="only the ops whose name contains this; may repeat"
    )
    parser.add_argument("--compile", action="store_true", help="also time torch.compile on the memory-bound ops")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    bench = Bench(options)
    print(
        f"{bench.device.description}; {options.dtype}; torch {torch.__version__}; "
        f"copy rate {bench.copy_rate / 1e9:.0f} GB/s"
    )
    print(
        f"{'op':20} {'shape':17} {'xnpy':>12} {'speedup':>7}   share of the copy rate: xnpy, eager"
        + ", compiled" * options.compile
    )
    results = []
    with torch.inference_mode():
        for row in rows(bench.gpu):
            if any(keyword in row.name for keyword in options.keywords or [""]):
                results.append(bench.measure(row))
                print(bench.line(results[-1]), flush=True)
    if results:
        speedups = [result["seconds"]["eager"] / result["seconds"]["xnpy"] for result in results]
        print(f"geometric mean of the speedups over eager: {statistics.geometric_mean(speedups):.2f}x")
    if bound := [result["seconds"] for result in results if not result["flops"]]:
        for peer in list(bound[0])[1:]:
            mean = statistics.geometric_mean(times[peer] / times["xnpy"] for times in bound)
            print(f"of the memory-bound rows alone, over {peer}: {mean:.2f}x")
    if options.json:
        header = {"device": bench.device.description, "dtype": options.dtype, "copy_rate": bench.copy_rate}
        options.json.write_text(json.dumps({**header, "results": results}, indent=1))


if __name__ == "__main__":
    main()
