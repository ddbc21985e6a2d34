"""What embedding costs, beside PyTorch in one run: the import, a new process's first result, and transfers.

python benchmarks/embedding.py --backend cuda
"""

import argparse
import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from turns import seconds_each

import xnpy

TIMED_IMPORT = "import numpy, time; start = time.perf_counter(); import xnpy; print(time.perf_counter() - start)"


def process(code: str) -> tuple[float, str]:
    start = time.perf_counter()
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, printed.strip()


def first_results(device: str, rounds: int) -> None:
    programs = [
        f"import {name}; x = {name}.ones((64, 64), device={device!r}); print({name}.sum(x @ x + x).item())"
        for name in ("xnpy", "torch")
    ]
    # This also warms every cache.
    if len({process(program)[1] for program in programs}) != 1:
        raise SystemExit("the first results differ, so nothing was timed")
    ours, theirs = map(
        statistics.median, zip(*([process(program)[0] for program in programs] for _ in range(rounds)), strict=True)
    )
    print(f"a process that prints one result: {ours:.2f} s, PyTorch {theirs:.2f} s, ratio {ours / theirs:.2f}")


def transfers(device: str, megabytes: int, rounds: int) -> None:
    host, backend = np.random.default_rng(0).random(megabytes << 18, np.float32), xnpy.backend(device)
    ours, theirs = xnpy.asarray(host, device=backend), torch.from_numpy(host).to(device)
    if not np.array_equal(ours.numpy(), host):
        raise SystemExit("the round trip changed the data, so nothing was timed")
    directions = {
        "to the device": [lambda: xnpy.asarray(host, device=backend), lambda: torch.from_numpy(host).to(device)],
        "to the host": [ours.numpy, theirs.cpu],
    }
    for direction, calls in directions.items():
        rate, peer = (host.nbytes / each / 1e9 for each in seconds_each(calls, torch.cuda.synchronize, rounds))
        print(f"{megabytes} MiB {direction}: {rate:.1f} GB/s, PyTorch {peer:.1f} GB/s, ratio {rate / peer:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{xnpy.backend(options.backend).description}; torch {torch.__version__}")
    # As an install does, or the sources would be compiled at every start.
    for path in Path(xnpy.__file__).parent.iterdir():
        (compileall.compile_dir if path.is_dir() else compileall.compile_file)(path, quiet=1)
    added = statistics.median(float(process(TIMED_IMPORT)[1]) for _ in range(options.rounds))
    print(f"import xnpy after NumPy: {added * 1000:.0f} ms")
    first_results(options.backend, options.rounds)
    for megabytes in (1, 16, 256) if options.backend == "cuda" else ():
        transfers(options.backend, megabytes, options.rounds)


if __name__ == "__main__":
    main()
