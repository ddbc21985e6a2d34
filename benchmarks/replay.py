"""A captured function's time over that of the function itself, for short and long ones on small and large tensors.

python benchmarks/replay.py --backend cuda
"""

import argparse
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import xnpy
from xnpy import Backend, Tensor, nn

Workload: TypeAlias = tuple[str, Callable[..., object], Sequence[Tensor]]

SECONDS_PER_TRIAL = 0.002


def chain(x: Tensor) -> Tensor:
    for _ in range(10):
        x = nn.relu(x * 0.5)
    return x


def residual(x: Tensor) -> Tensor:
    return functools.reduce(lambda y, _: y * 0.5 + x, range(10), x)


def layers(x: Tensor, *weights: Tensor) -> Tensor:
    return functools.reduce(lambda y, weight: nn.relu(nn.linear(y, weight)), weights, x)


def recurrence(steps: Tensor) -> Tensor:
    return functools.reduce(lambda state, step: xnpy.tanh(state * 0.5 + step), steps)


def increment(*tensors: Tensor) -> None:
    for x in tensors:
        x += 1


def workloads(device: Backend[Any], sides: Sequence[int]) -> Iterator[Workload]:
    def normal(*shape: int) -> Tensor:
        return xnpy.randn(shape, device=device)

    for side in sides:
        a, b = normal(side, side), normal(side, side)
        yield f"a + b, {side}²", lambda a, b: a + b, (a, b)
        yield f"silu(a) * b, {side}²", lambda a, b: nn.silu(a) * b, (a, b)
        yield f"a chain of 20 ops, {side}²", chain, (a,)
        yield f"20 ops that reuse a, {side}²", residual, (a,)
        yield f"a row after another, {side}²", recurrence, (a,)
        yield f"a row times b.mT, {side}²", lambda x, b: x @ b, (a[:1], b.mT)
        yield f"two views of a sum, {side}²", lambda a: tuple(xnpy.reshape(a + 1, (-1, 2)).mT), (a,)
        yield f"weights as arguments, {side}²", layers, (normal(1, side), *(normal(side, side) for _ in range(8)))
    for count in (1, 20, 2000):
        yield f"{count} written arguments", increment, [normal(16) for _ in range(count)]


def best_seconds(device: Backend[Any], calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The least time for one of each call. They take turns, as a machine's speed wanders."""

    def trial(call: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        device.synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = math.ceil(SECONDS_PER_TRIAL / min(trial(call, 2) for call in (*calls, *calls)))
    return list(map(min, zip(*([trial(call, repeats) for call in calls] for _ in range(rounds)), strict=True)))


def beside_a_recording(device: Backend[Any], rounds: int) -> tuple[float, float]:
    """The time of `x + y` alone, and while another thread is paused inside a function that it is capturing."""
    x, y = (xnpy.randn(576, device=device) for _ in range(2))
    alone, beside = math.inf, math.inf
    for _ in range(rounds):
        alone = min(alone, *best_seconds(device, [lambda: x + y], 3))
        meeting = threading.Barrier(2)

        def paused(z: Tensor, meeting: threading.Barrier = meeting) -> Tensor:
            total = x + z
            meeting.wait()
            meeting.wait()
            return total

        (thread := threading.Thread(target=xnpy.capture, args=(paused, y))).start()
        meeting.wait()
        beside = min(beside, *best_seconds(device, [lambda: x + y], 3))
        meeting.wait()
        thread.join()
    return alone, beside


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--sides", type=int, nargs="+", default=[16, 256, 2048])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    device = xnpy.backend(options.backend)
    print(device.description)
    for name, function, tensors in workloads(device, options.sides):
        calls = [functools.partial(each, *tensors) for each in (function, xnpy.capture(function, *tensors))]
        eager, replayed = best_seconds(device, calls, options.rounds)
        print(f"{name:36} {eager * 1e6:9.1f} us, captured {replayed * 1e6:9.1f} us, ratio {replayed / eager:.2f}")
    alone, beside = beside_a_recording(device, options.rounds)
    print(f"x + y {alone * 1e6:.2f} us, beside a recording {beside * 1e6:.2f} us, ratio {beside / alone:.2f}")


if __name__ == "__main__":
    main()
