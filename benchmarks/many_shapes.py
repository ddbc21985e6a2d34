"""A server's stream of requests with hundreds of shapes through a small encoder, compiled and eager.

python benchmarks/many_shapes.py --backend cuda

The compiled function starts with no recording, so its time includes all that it spends on making them.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from plain_models import build, text, xnpy_library
from soak import MEGABYTE, memory

import xnpy
from xnpy import Backend, Tensor

REPORTS, REQUESTS_PER_TURN = 8, 10


def shapes(count: int) -> list[tuple[int, int]]:
    """The batch and the tokens of each request. Most are one short text, and a few are many or long."""
    random = np.random.default_rng(0)
    batches, tokens = random.geometric(0.48, count), random.lognormal(3.7, 0.7, count).clip(2, 512).astype(int)
    return list(zip(batches.tolist(), tokens.tolist(), strict=True))


def seconds_for(model: Callable[..., Tensor], requests: Sequence[tuple[Tensor, Tensor]], device: Backend[Any]) -> float:
    start = time.perf_counter()
    for request in requests:
        model(*request)
        device.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    device, stream = xnpy.backend(options.backend), shapes(options.requests)
    lib = xnpy_library(device, xnpy.bfloat16 if device.name.startswith("cuda") else xnpy.float32)
    model, _ = build("bert-sentence", lib, depth=options.depth, width=options.width)
    requests = [(text.random_ids(lib, *shape), lib.asarray(np.ones(shape, bool))) for shape in stream]
    print(f"{device.description}: {len(stream)} requests with {len(set(stream))} shapes")

    # Another compiled function loads the kernels, and shows that the results are right.
    trial = xnpy.compile(model)
    for request in requests[:20]:
        *_, replayed = (trial(*request) for _ in range(4))
        got, wanted = (xnpy.astype(x, xnpy.float32).numpy() for x in (replayed, model(*request)))
        if not np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted):
            raise SystemExit("the compiled function gives other values, so nothing was timed")
    del trial

    fast: Callable[..., Tensor] = xnpy.compile(model)
    seconds, order = {model: 0.0, fast: 0.0}, [model, fast]
    for done in range(REQUESTS_PER_TURN, len(requests) + 1, REQUESTS_PER_TURN):
        # Whichever meets a shape first fills the caches of plans and of memory for the other.
        order.reverse()
        for each in order:
            seconds[each] += seconds_for(each, requests[done - REQUESTS_PER_TURN : done], device)
        if done * REPORTS % len(requests) < REQUESTS_PER_TURN * REPORTS:
            eager, compiled = seconds.values()
            sizes = ", ".join(f"{name} {size / MEGABYTE:.0f} MB" for name, size in memory(device).items())
            print(f"{done:6}: eager {eager:.2f} s, compiled {compiled:.2f} s, ratio {compiled / eager:.2f}; {sizes}")


if __name__ == "__main__":
    main()
