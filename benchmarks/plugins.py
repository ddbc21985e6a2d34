"""What `compile` and the program op give a plugin, on one pass of a plain encoder with MiniLM's shapes.

python benchmarks/plugins.py    # needs examples/opencl_backend
"""

import argparse
import collections
import functools
import inspect
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from plain_models import text, xnpy_library
from turns import medians

import xnpy
from xnpy import Backend

MINILM = {"depth": 6, "width": 384, "head_dim": 32}
NO_WORK = {"name", "synchronize", "slice", "alloc_uninit"}


def variant(name: str, **members: object) -> Any:
    """The backend with other members, and with a stopwatch on its gemm that runs once `gemm_seconds` is a number."""
    base = type(xnpy.backend(name))

    def gemm(self: Any, /, *buffers: Any, plan: Any) -> None:
        if self.gemm_seconds is None:
            return base.gemm(self, *buffers, plan=plan)
        self.synchronize()
        start = time.perf_counter()
        base.gemm(self, *buffers, plan=plan)
        self.synchronize()
        self.gemm_seconds += time.perf_counter() - start

    return type(base.__name__, (base,), {"gemm": gemm, "gemm_seconds": None, **members})()


def counts(device: Backend[Any], work: Callable[[], object]) -> tuple[int, int]:
    """How many calls reach the backend's own ops, and how many its allocator."""
    members = (Backend.__abstractmethods__ | {"run_program"}) - {"name"}
    names = {inspect.unwrap(getattr(type(device), name)).__code__: name for name in members}
    names.pop(inspect.unwrap(Backend.run_program).__code__, None)
    calls = collections.Counter[str | None]()
    sys.setprofile(lambda frame, event, _: calls.update([names.get(frame.f_code)] * (event == "call")))
    work()
    sys.setprofile(None)
    return sum(calls[name] for name in members - NO_WORK), calls["alloc_uninit"]


def seconds(device: Any, work: Callable[[], object], *, with_gemm: bool) -> float:
    device.synchronize()
    device.gemm_seconds, start = None if with_gemm else 0.0, time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - start - (device.gemm_seconds or 0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=27, help="of the one sentence")
    parser.add_argument("--rounds", type=int, default=15, help="each time is the median of so many passes")
    options = parser.parse_args()
    # The random weights are drawn on the host.
    warnings.simplefilter("ignore", xnpy.HostFallbackWarning)
    devices = {
        "numpy, as the scaffold": variant("numpy"),
        "opencl without its program op": variant("opencl", step_kinds=frozenset(), run_program=Backend.run_program),
        "opencl": variant("opencl"),
    }
    rows, trials = [], []
    for name, device in devices.items():
        model, inputs = text.bert(xnpy_library(device, xnpy.float32), 1, options.tokens, **MINILM)
        for mode, function in (("eager", model), ("compiled", xnpy.compile(model))):
            work = functools.partial(function, *inputs)
            for _ in range(5):
                work()
            rows.append((name, mode, *counts(device, work)))
            trials += [functools.partial(seconds, device, work, with_gemm=each) for each in (True, False)]
    times = medians(trials, options.rounds)
    print("| Backend | Mode | Primitive calls | Allocations | Pass, ms | Outside gemm, ms |\n|---|---|--:|--:|--:|--:|")
    for row, whole, outside in zip(rows, times[::2], times[1::2], strict=True):
        print("|", *(f"{cell} |" for cell in row), f"{whole * 1e3:.1f} | {outside * 1e3:.1f} |")


if __name__ == "__main__":
    main()
