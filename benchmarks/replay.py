"""A captured and a compiled function's time over that of the function itself, for short and long ones, small and large.

python benchmarks/replay.py --backend cuda
"""

import argparse
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from turns import seconds_per_call

import xnpy
from xnpy import Backend, Tensor, nn

Workload: TypeAlias = tuple[str, Callable[..., object], Sequence[Tensor]]

SECONDS_PER_TRIAL = 0.002
CALLS_UNTIL_REPLAY = 3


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

    row = normal(576), normal(576)
    yield "silu(a) * b, 576", lambda a, b: nn.silu(a) * b, row
    yield "a * b + a, 576", lambda a, b: a * b + a, row
    yield "softmax(a @ b.mT), 576", lambda a, b: nn.softmax(a @ b.mT), [x[None] for x in row]
    for side in sides:
        a, b = normal(side, side), normal(side, side)
        yield f"a + b, {side}²", lambda a, b: a + b, (a, b)
        yield f"a + b on slices, {side}²", lambda a, b: a + b, list(normal(3, side, side)[1:])
        yield f"silu(a) * b, {side}²", lambda a, b: nn.silu(a) * b, (a, b)
        yield f"a chain of 20 ops, {side}²", chain, (a,)
        yield f"20 ops that reuse a, {side}²", residual, (a,)
        yield f"a row after another, {side}²", recurrence, (a,)
        yield f"a row times b.mT, {side}²", lambda x, b: x @ b, (a[:1], b.mT)
        yield f"two views of a sum, {side}²", lambda a: tuple(xnpy.reshape(a + 1, (-1, 2)).mT), (a,)
        yield f"weights as arguments, {side}²", layers, (normal(1, side), *(normal(side, side) for _ in range(8)))
    for count in (1, 20, 2000):
        yield f"{count} written arguments", increment, [normal(16) for _ in range(count)]


def on_host(result: Any) -> list[Any]:
    return [x.numpy() for x in (result if isinstance(result, tuple) else [result])]


def seconds_warm(device: Backend[Any], call: Callable[[], object]) -> float:
    """One trial, after calls that bring the operands into cache."""
    timed = functools.partial(seconds_per_call, call, device.synchronize)
    return timed(max(3, math.ceil(SECONDS_PER_TRIAL / timed(3))))


def typical(rounds: Iterable[tuple[float, float]]) -> tuple[float, float]:
    """The round with the median ratio. A machine's speed wanders, so only times from one round compare."""
    ordered = sorted(rounds, key=lambda times: times[1] / times[0])
    return ordered[len(ordered) // 2]


def beside_a_recording(device: Backend[Any]) -> tuple[float, float]:
    """The time of `x + y` alone, and while another thread is paused inside a function that it is capturing."""
    x, y = (xnpy.randn(576, device=device) for _ in range(2))
    meeting = threading.Barrier(2)

    def best() -> float:
        # In the first trial the other thread is still on its way to its wait, and competes for the GIL.
        return min(seconds_warm(device, lambda: x + y) for _ in range(3))

    def paused(z: Tensor) -> Tensor:
        total = x + z
        meeting.wait()
        meeting.wait()
        return total

    alone = best()
    (thread := threading.Thread(target=xnpy.capture, args=(paused, y))).start()
    meeting.wait()
    beside = best()
    meeting.wait()
    thread.join()
    return alone, beside


def compared(
    device: Backend[Any], function: Callable[..., object], tensors: Sequence[Tensor], rounds: int
) -> Iterator[str]:
    call = functools.partial(function, *tensors)
    for way, fast in ("captured", xnpy.capture(function, *tensors)), ("compiled", xnpy.compile(function)):
        replay = functools.partial(fast, *tensors)
        *_, result = (replay() for _ in range(CALLS_UNTIL_REPLAY))
        # A capture keeps the bits, and fused kernels may round otherwise.
        tolerance = 1e-4 if way == "compiled" else 0
        if result is not None:
            got, wanted = np.array(on_host(result)), np.array(on_host(call()))
            if not np.allclose(got, wanted, 0, tolerance * np.abs(wanted).max(), equal_nan=True):
                raise SystemExit(f"the {way} function gives other values, so nothing was timed")
        eager, replayed = typical((seconds_warm(device, call), seconds_warm(device, replay)) for _ in range(rounds))
        yield f"{way} {replayed * 1e6:8.1f} of {eager * 1e6:8.1f} us, ratio {replayed / eager:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--sides", type=int, nargs="+", default=[16, 256, 2048])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    device, rounds = xnpy.backend(options.backend), range(options.rounds)
    print(device.description)
    for name, function, tensors in workloads(device, options.sides):
        print(f"{name:36} {'; '.join(compared(device, function, tensors, options.rounds))}")
    alone, beside = typical(beside_a_recording(device) for _ in rounds)
    print(f"x + y {alone * 1e6:.2f} us, beside a recording {beside * 1e6:.2f} us, ratio {beside / alone:.2f}")


if __name__ == "__main__":
    main()
