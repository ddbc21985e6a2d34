"""Every op that real models call, at their shapes and strides, beside eager PyTorch. The worst rows come first.

python benchmarks/corners.py --backend cpu --dtype float32 --sweep

In a row, * marks an operand that is not contiguous. Results are checked first. Among so many rows some are slow by
chance, so each slow one is timed again at the end, in three times as many rounds, and that figure stands.
"""

import argparse
import collections
import functools
import json
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from model_ops.architectures import ARCHITECTURES
from model_ops.equivalents import EQUIVALENTS, NEED_POSITIVE_VALUES
from model_ops.recording import Call, Operand, calls_of
from peers import Peers, to_torch
from turns import seconds_each

import xnpy
from xnpy import Tensor

PYTHON_SECONDS = 15e-6
"""What a tiny op may lose to PyTorch's dispatch in C++ before it counts as slower."""
TRIAL_SECONDS = 0.01
SLOW = 0.8
LONG_SECONDS = 50e-6
"""A call that takes either side this long is more than the time to make it."""


class Row(NamedTuple):
    model: str
    op: str
    call: str
    ours: float
    theirs: float
    """In seconds."""

    @property
    def speedup(self) -> float:
        return max(self.theirs / self.ours, min((self.theirs + PYTHON_SECONDS) / self.ours, 1))

    def __str__(self) -> str:
        return f"{self.speedup:6.2f}x {self.ours * 1e6:9.0f} us  {self.model:13}{self.call}"


def recorded(names: Iterable[str], *, sweep: bool, batches: int = 1) -> dict[Call, str]:
    """Each distinct call, with the first model that makes it."""
    calls: dict[Call, str] = {}
    for name in names:
        make, sizes = ARCHITECTURES[name]
        for batch, size in sizes if sweep else sizes[:1]:
            with torch.device("meta"):
                run = make(batch * batches, size)
            calls = dict.fromkeys(calls_of(run), name) | calls
    return calls


def operands(peers: Peers, call: Call) -> Iterator[Any]:
    """The call's arguments and keywords with random tensors, for xnpy and then for PyTorch."""
    described: list[Operand] = []
    call.bound(described.append)
    table = next(each for each in described if each.kind == "float")
    buffers, random = [], np.random.default_rng(0)
    for seed, (shape, strides, kind) in enumerate(described):
        count = xnpy.Layout(shape, strides).stop
        if kind == "float":
            values = xnpy.randn(count, seed=seed, dtype=peers.dtype, device=peers.device)
            buffers.append(abs(values) + 0.5 if call.name in NEED_POSITIVE_VALUES else values)
        else:
            drawn = (
                random.random(count) < 0.9
                if kind == "bool"
                else random.integers(max(table.shape[:1], default=1), size=count)
            )
            buffers.append(xnpy.asarray(drawn, device=peers.device))
    ours, theirs = iter(buffers), (to_torch(each, peers.peer).clone() for each in buffers)
    yield call.bound(lambda operand: xnpy.as_strided(next(ours), operand.shape, operand.strides))
    yield call.bound(lambda operand: next(theirs).as_strided(operand.shape, operand.strides))


def _values(result: Any, device: str) -> Any:
    """Of a sort, the values: PyTorch's order of equal ones may differ."""
    first = result[0] if isinstance(result, tuple) else result
    return (to_torch(first, device) if isinstance(first, Tensor) else first).double()


def measure(peers: Peers, call: Call, model: str, rounds: int) -> Row:
    functions = EQUIVALENTS[call.name], call.function
    runs = [
        functools.partial(function, *arguments, **keywords)
        for function, (arguments, keywords) in zip(functions, operands(peers, call), strict=True)
    ]
    got, wanted = (_values(run(), peers.peer) for run in runs)
    # PyTorch's half kernels may round at every step.
    if not (got - wanted).norm() <= max(2.0 ** (4 - peers.dtype.precision), 1e-4) * wanted.norm():
        raise SystemExit(f"{call}: the results differ, so nothing was timed")
    return Row(model, call.name, str(call), *seconds_each(runs, peers.wait, rounds, TRIAL_SECONDS, rests=not peers.gpu))


def summary(name: str, rows: list[Row]) -> str:
    speedups = [row.speedup for row in rows]
    slow, mean = sum(each < SLOW for each in speedups), statistics.geometric_mean(speedups)
    return f"{name:30}{len(rows):6}{slow:11}{min(speedups):8.2f}{mean:16.2f}"


def report(rows: list[Row], most: int) -> None:
    rows = sorted(rows, key=lambda row: row.speedup)
    print(*rows[:most], f"\n{'':30}{'rows':>6}{f'under {SLOW}':>11}{'worst':>8}{'geometric mean':>16}", sep="\n")
    by_op = collections.defaultdict(list)
    for row in rows:
        by_op[row.op].append(row)
    long = [row for row in rows if max(row.ours, row.theirs) >= LONG_SECONDS]
    groups = [*by_op.items(), ("all", rows), (f"all from {LONG_SECONDS * 1e6:.0f} us on", long)]
    print(*(summary(name, group) for name, group in groups if group), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--model", choices=ARCHITECTURES, nargs="+", action="extend", help="(default: all)")
    parser.add_argument("--op", choices=EQUIVALENTS, nargs="+", action="extend", metavar="OP", help="(default: all)")
    parser.add_argument("--sweep", action="store_true", help="also other batches and sizes of each model's input")
    parser.add_argument("--batches", type=int, default=1, help="make each batch so many times as large")
    parser.add_argument("--worst", type=int, default=40, help="how many rows to list")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    peers = Peers(options.backend, options.dtype)
    calls = recorded(options.model or ARCHITECTURES, sweep=options.sweep, batches=options.batches)
    print(f"{peers.device.description}; {options.dtype}; torch {torch.__version__}")
    print("not compared:", *sorted({call.name for call in calls} - {*EQUIVALENTS}), flush=True)
    with torch.inference_mode():
        chosen = [call for call in calls if call.name in (options.op or EQUIVALENTS)]
        first = {call: measure(peers, call, calls[call], options.rounds) for call in chosen}
        slow = [call for call, row in first.items() if row.speedup < SLOW]
        print(f"timed again: {len(slow)}", flush=True)
        rows = [*(first | {call: measure(peers, call, calls[call], 3 * options.rounds) for call in slow}).values()]
    if not rows:
        sys.exit("these models call none of these ops")
    report(rows, options.worst)
    if options.json:
        header = {"device": peers.device.description, "dtype": options.dtype}
        options.json.write_text(json.dumps({**header, "results": [row._asdict() for row in rows]}, indent=1))


if __name__ == "__main__":
    main()
