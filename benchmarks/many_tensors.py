"""Loading a file of many small tensors, as our time over the safetensors package's. The target is 3 at most."""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
from turns import medians

import xnpy


def seconds(load: Callable[[], object]) -> float:
    """Freeing the tensors is not counted."""
    start = time.perf_counter()
    _tensors = load()
    return time.perf_counter() - start


def write(folder: Path, count: int) -> tuple[Path, Path]:
    paths, random = (folder / "many.safetensors", folder / "many.gguf"), np.random.default_rng(0)
    arrays = {f"layers.{i}.weight": random.random((1 + i % 3, 1 + i % 16), np.float32) for i in range(count)}
    safetensors.numpy.save_file(arrays, paths[0])
    writer = gguf.GGUFWriter(paths[1], "many")
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--tensors", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain, packed = write(Path(folder), options.tensors)
        loads = {
            "the safetensors package": lambda: safetensors.numpy.load_file(plain),
            "safetensors": lambda: xnpy.load(plain, device=options.backend),
            "safetensors as float16": lambda: xnpy.load(plain, device=options.backend, dtype=xnpy.float16),
            "GGUF": lambda: xnpy.load(packed, device=options.backend),
        }
        times = medians([functools.partial(seconds, load) for load in loads.values()], options.rounds)
    for name, taken in zip(loads, times, strict=True):
        print(f"{name:<24} {taken:6.2f} s {taken / times[0]:6.2f}")


if __name__ == "__main__":
    main()
