"""Mixed ops and compiled functions with changing shapes on many threads against one backend, checked against NumPy.

python benchmarks/soak.py --backend cuda

The exit status is 0 if every result was right and memory stayed flat after the warm-up, and 1 otherwise.
"""

import argparse
import functools
import gc
import queue
import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

import xnpy
from xnpy import Backend, Tensor, nn

Array: TypeAlias = npt.NDArray[Any]

ROUNDS = 10
WARM_UP_ROUNDS = 4
"""Kernels load and caches fill during these."""
CHAIN_STEPS = 12
LONGEST_SIDE = 64
MEGABYTE = 2**20
ALLOWED_GROWTH = {"rss": 16 * MEGABYTE, "live": 0, "reserved": 16 * MEGABYTE}
"""A cache's high-water mark depends on how the threads happen to meet. A leak of 32 bytes an op exceeds this."""
TOLERANCE = 1e-3


class Pair(NamedTuple):
    """A matrix on the device, and what it should hold."""

    ours: Tensor
    wanted: Array


class Step(NamedTuple):
    """Each keeps values near 1 and magnifies no error much, so that one tolerance fits every chain."""

    ops: int
    """The backend ops that it takes, not counting allocation."""
    run: Callable[[Tensor, Array], tuple[Tensor, Array]]


def centred_softmax(x: Tensor, y: Array) -> tuple[Tensor, Array]:
    return x - nn.softmax(x), y - np.exp(y) / np.exp(y).sum(axis=1, keepdims=True)


def product(x: Tensor, y: Array) -> tuple[Tensor, Array]:
    return xnpy.tanh(x @ (x.mT @ x) * (1 / y.size) + x), np.tanh(y @ (y.T @ y) / y.size + y)


def lookup(x: Tensor, y: Array) -> tuple[Tensor, Array]:
    ids = np.arange(len(y)) * 7 % len(y) - 1
    return xnpy.take(x, xnpy.asarray(ids, device=x.device), axis=0), y[ids]


def normed_in_place(x: Tensor) -> Tensor:
    x *= xnpy.rsqrt(xnpy.mean(x * x, axis=1, keepdims=True) + 1)
    return xnpy.tanh(x @ x.mT * 0.1)


def on_a_corner(fast: Callable[[Tensor], Tensor], x: Tensor, y: Array) -> tuple[Tensor, Array]:
    """`fast` is `normed_in_place`, compiled. It gets corners of a few sizes, so that it replays."""
    side = next(side for side in (32, 8, 2) if side <= min(y.shape))
    x, y, corner = x.copy(), y.copy(), (slice(side), slice(side))
    written, normed = x[corner].copy(), y[corner] / np.sqrt((y[corner] ** 2).mean(axis=1, keepdims=True) + 1)
    x[corner] = fast(written) - written
    y[corner] = np.tanh(normed @ normed.T * 0.1) - normed
    return x, y


def attended(x: Tensor) -> Tensor:
    heads = x[None, None]
    return nn.linear(nn.attention(heads, heads, heads, causal=True)[0, 0], xnpy.eye(2, device=x.device)) * 0.5 - x


def on_two_columns(fast: Callable[[Tensor], Tensor], x: Tensor, y: Array) -> tuple[Tensor, Array]:
    """`fast` is `attended`, compiled. It gets every length, so some threads record while others replay."""
    x, y, columns = x.copy(), y.copy(), y[:, :2]
    weights = np.tril(np.exp(columns @ columns.T / np.sqrt(2)))
    x[:, :2] = fast(x[:, :2].copy())
    y[:, :2] = weights @ columns / weights.sum(axis=1, keepdims=True) * 0.5 - columns
    return x, y


def compiled_steps() -> list[Step]:
    return [
        Step(12, functools.partial(on_a_corner, xnpy.compile(normed_in_place))),
        Step(7, functools.partial(on_two_columns, xnpy.compile(attended))),
    ]


STEPS = [
    Step(2, lambda x, y: (xnpy.sin(x + 0.5), np.sin(y + 0.5))),
    Step(3, lambda x, y: (xnpy.cos(x) - x * 0.25, np.cos(y) - y * 0.25)),
    Step(3, lambda x, y: (xnpy.tanh(x - xnpy.max(x, axis=0)), np.tanh(y - y.max(axis=0)))),
    Step(2, lambda x, y: (x - xnpy.mean(x, axis=1, keepdims=True), y - y.mean(axis=1, keepdims=True))),
    Step(3, lambda x, y: (xnpy.where(x > 0, x, x * 0.5), np.where(y > 0, y, y * 0.5))),
    Step(1, lambda x, y: (xnpy.maximum(x, x[::-1]), np.maximum(y, y[::-1]))),
    Step(1, lambda x, y: (xnpy.contiguous(x.mT), y.T)),
    Step(2, lambda x, y: (xnpy.concat([x[:, 1:], x[:, :1]], axis=1), np.roll(y, -1, axis=1))),
    Step(2, lambda x, y: (xnpy.astype(xnpy.astype(x, xnpy.float64), xnpy.float32), y)),
    Step(2, centred_softmax),
    Step(5, product),
    Step(2, lookup),
]


def is_right(pair: Pair) -> bool:
    got = pair.ours.numpy()
    return got.shape == pair.wanted.shape and bool(np.abs(got - pair.wanted).max() <= TOLERANCE)


def work(
    device: Backend,
    steps: list[Step],
    ops: int,
    seed: int,
    inbox: queue.SimpleQueue[Pair],
    outbox: queue.SimpleQueue[Pair],
) -> tuple[int, int]:
    """Start chains for the next thread, and finish, check and drop those of the last. Returns (ops, wrong results)."""
    choices, numbers = random.Random(seed), np.random.default_rng(seed)
    done = wrong = 0

    def extended(pair: Pair) -> Pair:
        nonlocal done
        for step in choices.choices(steps, k=CHAIN_STEPS // 2):
            pair, done = Pair(*step.run(*pair)), done + step.ops
        return pair

    while done < ops:
        # A bounded queue, so that a slow neighbour does not look like a leak.
        is_handed_on = outbox.qsize() < 4
        values = numbers.uniform(-1, 1, numbers.integers(2, LONGEST_SIDE, 2, endpoint=True)).astype(np.float32)
        started = extended(Pair(xnpy.asarray(values, device=device), values))
        if is_handed_on:
            outbox.put(started)
        else:
            wrong += not is_right(extended(started))
        del started
        if not inbox.empty():
            wrong += not is_right(extended(inbox.get()))
    return done, wrong


def memory(device: Backend) -> dict[str, int]:
    """The figures that this system and this backend have, in bytes."""
    gc.collect()
    device.synchronize()
    figures = {}
    if (status := Path("/proc/self/status")).exists():
        figures["rss"] = int(status.read_text().split("VmRSS:")[1].split()[0]) * 1024
    if (stats := device.memory_stats()) is not None:
        figures |= {"live": stats.live, "reserved": stats.reserved}
    return figures


def soak(device: Backend, ops: int, threads: int) -> list[str]:
    """Print the figures after each round, and return what went wrong."""
    boxes = [queue.SimpleQueue[Pair]() for _ in range(threads)]
    done, wrong, history = 0, 0, []
    with ThreadPoolExecutor(threads) as pool:
        for turn in range(ROUNDS):
            each = -(-ops // (ROUNDS * threads))
            # The threads share the compiled functions for one round. Their memory must go when they are dropped.
            steps = [*STEPS, *compiled_steps()]
            jobs = [
                pool.submit(work, device, steps, each, turn * threads + i, boxes[i - 1], boxes[i])
                for i in range(threads)
            ]
            del steps
            for job_done, job_wrong in [job.result() for job in jobs]:
                done, wrong = done + job_done, wrong + job_wrong
            for box in boxes:
                while not box.empty():
                    wrong += not is_right(box.get())
            history.append(memory(device))
            figures = ", ".join(f"{name} {size / MEGABYTE:.2f} MB" for name, size in history[-1].items())
            print(f"{done:>9} ops, {wrong} wrong: {figures}", flush=True)
    complaints = [f"{wrong} results were wrong"] if wrong else []
    for name, warm in history[WARM_UP_ROUNDS - 1].items():
        if (growth := history[-1][name] - warm) > ALLOWED_GROWTH[name]:
            complaints.append(f"{name} grew by {growth} bytes after the warm-up")
    return complaints


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto", help="cpu, cuda, a plugin's name, ... (default: cuda if it works)")
    parser.add_argument("--ops", type=int, default=1_000_000, help="on all threads together (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=8, help="(default: %(default)s)")
    options = parser.parse_args()
    if min(options.ops, options.threads) < 1:
        parser.error("--ops and --threads must be at least 1")
    try:
        device = xnpy.backend(options.backend)
    except xnpy.XnpyError as error:
        parser.error(str(error))
    complaints = soak(device, options.ops, options.threads)
    print(f"{device.name}: {'; '.join(complaints) or 'every result was right, and memory stayed flat'}")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
