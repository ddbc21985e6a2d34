"""ONNX files beside onnxruntime on a CPU, and on a GPU beside the same model written by hand and compiled.

python benchmarks/onnx_models.py --backend cuda

The models that are not on the hub are exported from transformers, and kept in --folder.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from exported_models import ARCHITECTURES, PUBLISHED, Inputs, export
from plain_models import build, xnpy_library
from turns import medians, trial_of

import xnpy
import xnpy.onnx

SECONDS_PER_TRIAL = 0.2
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
"""For the norm of the difference from onnxruntime's result, over the norm of that."""


class Twin(NamedTuple):
    """An architecture, and the model in plain_models that has its layers."""

    architecture: str
    size: tuple[int, int]
    plain: str
    plain_sizes: dict[str, int]


_MINILM = {"depth": 6, "width": 384, "head_dim": 32}
_SMOLLM = {"depth": 30, "width": 576, "inner": 1536, "kv_heads": 3}
TWINS = {
    "minilm-batch": Twin("minilm", (64, 128), "bert-batch", {"tokens": 128, **_MINILM}),
    "minilm-sentence": Twin("minilm", (1, 27), "bert-sentence", _MINILM),
    "bert-batch": Twin("bert", (64, 256), "bert-batch", {}),
    "bert-sentence": Twin("bert", (1, 27), "bert-sentence", {}),
    "llama-short": Twin("llama", (1, 128), "llama-prefill", {"tokens": 128, **_SMOLLM}),
    "llama-long": Twin("llama", (1, 2048), "llama-prefill", {"tokens": 2048, **_SMOLLM}),
    "vit": Twin("vit", (64, 224), "vit", {}),
    "resnet": Twin("resnet", (64, 224), "resnet-50", {}),
    "convnext": Twin("convnext", (64, 224), "convnext", {}),
    "mobilenet": Twin("mobilenet", (128, 224), "mobilenet", {}),
}


def files(names: list[str], folder: Path) -> dict[str, Path]:
    """Those that the folder lacks are exported side by side, or downloaded."""
    paths = {name: folder / f"{name}.onnx" for name in names}
    lacking = [name for name, path in paths.items() if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 8), multiprocessing.get_context("spawn")) as pool:
        for each in [pool.submit(export, name, paths[name]) for name in lacking if name not in PUBLISHED]:
            each.result()
    return paths | {name: PUBLISHED[name].download() for name in lacking if name in PUBLISHED}


def session(path: Path, threads: int) -> Callable[[Inputs], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return functools.partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def row(name: str, path: Path, device: xnpy.Backend[Any], options: argparse.Namespace) -> list[float]:
    """The seconds of an eager call, a compiled one and the peer's, and the error."""
    twin = TWINS[name] if options.is_gpu else None
    kind = (ARCHITECTURES | PUBLISHED)[twin.architecture if twin else name]
    dtype = xnpy.DType[options.dtype]
    model = xnpy.onnx.load(path, device, None if dtype is xnpy.float32 else dtype)
    reference = session(path, getattr(device, "threads", 0))

    def tensors(arrays: Inputs) -> Inputs:
        return {key: xnpy.asarray(x, dtype=model.inputs[key].dtype, device=device) for key, x in arrays.items()}

    arrays, compiled = kind.inputs(*options.size or kind.usual), xnpy.compile(model)
    wanted = reference(arrays)[0]
    # The length of speech depends on data, so that model runs as it is.
    with warnings.catch_warnings(action="ignore" if name == "piper" else "error", category=xnpy.CompileWarning):
        result, *_ = [compiled(tensors(arrays)) for _ in range(3)][-1].values()
    error = np.linalg.norm(xnpy.astype(result, xnpy.float32).numpy() - wanted) / np.linalg.norm(wanted)
    if twin:
        by_hand, examples = build(twin.plain, xnpy_library(device, dtype), **twin.plain_sizes)
        peer, arrays = functools.partial(xnpy.compile(by_hand), *examples), kind.inputs(*twin.size)
    else:
        peer = functools.partial(reference, arrays)
    ways = [functools.partial(model, inputs := tensors(arrays)), functools.partial(compiled, inputs), peer]
    for way in ways * 3:
        way()
    trials = [functools.partial(trial_of, SECONDS_PER_TRIAL, way, device.synchronize) for way in ways]
    return [*medians(trials, options.rounds), float(error)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", choices=TOLERANCES, help="(default: bfloat16 on a GPU, else float32)")
    parser.add_argument("--model", nargs="+", action="extend", help="(default: all)")
    parser.add_argument("--size", type=int, nargs=2, metavar=("BATCH", "LENGTH"), help="on a CPU; or an image's side")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()) / "xnpy-onnx-models")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    options.is_gpu = xnpy.backend(options.backend).name.startswith("cuda")
    options.dtype = options.dtype or ("bfloat16" if options.is_gpu else "float32")
    known = list(TWINS if options.is_gpu else PUBLISHED | ARCHITECTURES)
    if not set(options.model or ()) <= set(known):
        parser.error(f"the models on this backend are {', '.join(known)}")
    options.model = options.model or known
    return options


def main() -> None:
    options = parse()
    device, speeds = xnpy.backend(options.backend), list[tuple[float, float]]()
    sources = {name: TWINS[name].architecture if options.is_gpu else name for name in options.model}
    paths = files(list(set(sources.values())), options.folder)
    print(f"{device.description}; {options.dtype}; a call in ms, then its speed over the peer's")
    columns = "eager", "compiled", "by hand" if options.is_gpu else "peer", "eager", "compiled", "error"
    print(" " * 16 + "".join(f"{column:>10}" for column in columns))
    for name, source in sources.items():
        eager, compiled, peer, error = row(name, paths[source], device, options)
        times = "".join(f"{each * 1e3:10.2f}" for each in (eager, compiled, peer))
        print(f"{name:16}{times}{peer / eager:10.2f}{peer / compiled:10.2f}{error:10.0e}", flush=True)
        if not name.endswith("int8"):
            if not error < TOLERANCES[options.dtype]:
                raise ArithmeticError(f"{name} differs from onnxruntime's result")
            speeds.append((peer / eager, peer / compiled))
    for way, column in zip(("eager", "compiled"), zip(*speeds, strict=True), strict=False):
        print(f"{way} float models: geometric mean {statistics.geometric_mean(column):.2f}, worst {min(column):.2f}")


if __name__ == "__main__":
    main()
