"""Plainly written models under `xnpy.compile`, beside PyTorch: compiled and in a CUDA graph on a GPU, eager on a CPU.

python benchmarks/models.py --backend cuda

Each library runs each model in a process of its own, which starts with empty caches. Results are checked first.
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from plain_models import MODELS, build, torch_library, xnpy_library
from turns import medians, seconds_per_call, trial_of

import xnpy

CACHE_VARIABLES = ("XNPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
CALLS_TO_SETTLE = 5
SECONDS_PER_TRIAL = 0.05
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""For the norm of the difference between two results, over the norm of one."""


class Side:
    """A library's ways to run one model."""

    ways: dict[str, Callable[[], Any]]
    wait: Callable[[], None]

    def trial(self, way: str) -> float:
        return trial_of(SECONDS_PER_TRIAL, self.ways[way], self.wait)

    def settle(self, way: str) -> float:
        """The time that the first calls take beyond that of calls at full speed."""
        times = [seconds_per_call(self.ways[way], self.wait) for _ in range(CALLS_TO_SETTLE)]
        return sum(times) - len(times) * min(times)


class Ours(Side):
    def __init__(self, name: str, device: xnpy.Backend[Any], dtype: xnpy.DType) -> None:
        model, inputs = build(name, xnpy_library(device, dtype))
        compiled = xnpy.compile(model)
        self.ways = {"eager": lambda: model(*inputs), "compiled": lambda: compiled(*inputs)}
        self.wait = device.synchronize

    def result(self, way: str) -> Any:
        return xnpy.astype(self.ways[way](), xnpy.float32).numpy()


class Peer(Side):
    def __init__(self, name: str, device: xnpy.Backend[Any], dtype: xnpy.DType) -> None:
        import torch

        torch.set_grad_enabled(False)
        torch.set_num_threads(getattr(device, "threads", torch.get_num_threads()))
        torch.backends.cudnn.allow_tf32 = False
        lib = torch_library(device, dtype)
        self.wait = torch.cuda.synchronize if lib.is_gpu else torch.cpu.synchronize
        if lib.is_gpu:
            torch.cuda.set_device(torch.device(device.name).index or 0)
        model, inputs = build(name, lib)
        self.call = functools.partial(
            torch.compile(model, dynamic=False, fullgraph=True) if lib.is_gpu else model, *inputs
        )
        self.ways = {"peer": self.call}

    def settle(self, way: str) -> float:
        import torch

        seconds = super().settle(way)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = self.call()

        def replay() -> Any:
            graph.replay()
            return result

        self.ways[way] = replay
        return seconds

    def result(self, way: str) -> Any:
        return self.ways[way]().float().cpu().numpy()


_side: Side
"""In a worker, what it runs."""


def _start(kind: type[Ours | Peer], name: str, options: argparse.Namespace, caches: str) -> None:
    global _side
    if not options.warm:
        os.environ.update({variable: os.path.join(caches, variable) for variable in CACHE_VARIABLES})
    _side = kind(name, xnpy.backend(options.backend), xnpy.DType[options.dtype])


def _call(method: str, way: str) -> Any:
    return getattr(_side, method)(way)


class Worker:
    """A `Side` in a new process. It stays for the timing, so nothing is compiled twice."""

    def __init__(
        self, kind: type[Ours | Peer], name: str, options: argparse.Namespace, stack: contextlib.ExitStack
    ) -> None:
        caches = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self.started = self.process.submit(_start, kind, name, options, caches)

    def begin(self, method: str, way: str) -> Future[Any]:
        return self.process.submit(_call, method, way)

    def ask(self, method: str, way: str) -> Any:
        return self.begin(method, way).result()


def check(workers: dict[str, Worker], tolerance: float) -> float:
    """The largest error of any way to run the model, against the last of them."""
    *results, wanted = (worker.ask("result", way) for way, worker in workers.items())
    errors = [float(np.linalg.norm(result - wanted) / np.linalg.norm(wanted)) for result in results]
    for way, error in zip(workers, errors, strict=False):
        if not error < tolerance:
            raise ArithmeticError(f"the {way} result differs by {error:.1e}")
    return max(errors)


def timed(workers: dict[str, Worker], cold: dict[str, Future[float]], options: argparse.Namespace) -> dict[str, Any]:
    for worker in workers.values():
        worker.started.result()
    first_calls = {way: each.result() for way, each in cold.items()}
    error = check(workers, TOLERANCES[options.dtype])
    trials = [functools.partial(worker.ask, "trial", way) for way, worker in workers.items()]
    seconds = dict(zip(workers, medians(trials, options.rounds), strict=True))
    return {"error": error, "seconds": seconds, "cold": first_calls}


def measure(names: Sequence[str], options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """These models compile at once, first in one library and then in the other. They are timed one at a time."""
    with contextlib.ExitStack() as stack:
        workers = {name: dict.fromkeys(("compiled", "eager"), Worker(Ours, name, options, stack)) for name in names}
        for name in names if options.peer else ():
            workers[name]["peer"] = Worker(Peer, name, options, stack)
        wait([worker.started for ways in workers.values() for worker in ways.values()])
        cold: dict[str, dict[str, Future[float]]] = {name: {} for name in names}
        for way in ("compiled", "peer") if options.peer and options.is_gpu else ("compiled",):
            for name in names:
                cold[name][way] = workers[name][way].begin("settle", way)
            wait([cold[name][way] for name in names])
        for name in names:
            try:
                yield {"model": name, **timed(workers[name], cold[name], options)}
            except Exception as error:
                # The other models have taken minutes to compile.
                print(f"{name} was not timed:", *traceback.format_exception(error), file=sys.stderr, flush=True)
        for ways in workers.values():
            for worker in ways.values():
                worker.process.shutdown(wait=False)


def speedup(result: dict[str, Any]) -> float:
    seconds: dict[str, float] = result["seconds"]
    return seconds.get("peer", seconds["eager"]) / seconds["compiled"]


def line(result: dict[str, Any]) -> str:
    times = "".join(f"{result['seconds'].get(way, math.nan) * 1e3:10.2f}" for way in ("eager", "compiled", "peer"))
    cold = "".join(f"{result['cold'].get(way, math.nan):10.1f}" for way in ("compiled", "peer"))
    return f"{result['model']:14}{times}{speedup(result):9.2f}x{cold}{result['error']:10.0e}".replace("nan", "  -")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", choices=TOLERANCES, help="(default: bfloat16 on a GPU, else float32)")
    parser.add_argument("--model", choices=MODELS, nargs="+", action="extend", help="(default: all)")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="compare with xnpy's eager run instead")
    parser.add_argument("--warm", action="store_true", help="use the usual caches of kernels, not empty ones")
    parser.add_argument("--jobs", type=int, default=1, help="models that compile at once, and so slow each other")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if min(options.jobs, options.rounds) < 1:
        parser.error("--jobs and --rounds must be at least 1")
    try:
        device = xnpy.backend(options.backend)
    except xnpy.XnpyError as error:
        parser.error(str(error))
    options.device, options.is_gpu = device.description, device.name.startswith("cuda")
    options.dtype = options.dtype or ("bfloat16" if options.is_gpu else "float32")
    return options


def main() -> None:
    options = parse()
    print(f"{options.device}; {options.dtype}; a call in ms, then the time until full speed in s")
    columns = ("eager", "compiled", "PyTorch", "speedup", "xnpy", "PyTorch", "error")
    print(" " * 14 + "".join(f"{column:>10}" for column in columns))
    names, results = options.model or list(MODELS), []
    for first in range(0, len(names), options.jobs):
        for result in measure(names[first : first + options.jobs], options):
            print(line(result), flush=True)
            results.append(result)
    if results:
        mean, worst = statistics.geometric_mean(map(speedup, results)), min(results, key=speedup)
        print(f"geometric mean of {len(results)}: {mean:.2f}x; worst: {speedup(worst):.2f}x ({worst['model']})")
    if options.json:
        header = {key: getattr(options, key) for key in ("device", "dtype", "warm", "jobs")}
        options.json.write_text(json.dumps({**header, "results": results}, indent=1))
    sys.exit(len(results) < len(names))


if __name__ == "__main__":
    main()
