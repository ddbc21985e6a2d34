"""The host's time for a small op (1 x 576), with every check on, beside PyTorch in one run.

python benchmarks/overhead.py --backend cuda
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from peers import to_torch

import xnpy
from xnpy import nn

CALLS = 500
"""Few enough for a GPU's queue to hold, so that the host never waits for it."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=51)
    options = parser.parse_args()
    device = xnpy.backend(options.backend)
    x, y, out = (xnpy.randn((1, 576), seed=seed, device=device) for seed in range(3))
    a, b, c = (to_torch(each, options.backend) for each in (x, y, out))
    gain, their_gain, buffers = y[0], b[0], (out.storage, x.storage, y.storage)
    dst, lhs, rhs = buffers
    np.testing.assert_array_equal((x + y).numpy(), (a + b).cpu().numpy())
    pairs: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "backend call, add(out=)": (
            lambda: device.binary(dst, lhs, rhs, kind="add", count=576),
            lambda: torch.add(a, b, out=c),
        ),
        "x + y": (lambda: x + y, lambda: a + b),
        "silu": (lambda: nn.silu(x), lambda: torch.nn.functional.silu(a)),
        "rms_norm": (lambda: nn.rms_norm(x, gain), lambda: torch.nn.functional.rms_norm(a, (576,), their_gain, 1e-5)),
    }

    def microseconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        elapsed = time.perf_counter() - start
        device.synchronize()
        c.cpu()
        return elapsed / CALLS * 1e6

    print(f"{device.description}; torch {torch.__version__}")
    for name, calls in pairs.items():
        rounds = [[microseconds(call) for call in calls] for _ in range(options.rounds)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:24} {ours:5.1f} us, PyTorch {theirs:5.1f} us, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
