"""Run an ONNX file, and print its inputs, its outputs and a profile. Or list what it needs that xnpy lacks."""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import numpy as np

import xnpy
from xnpy import ArgumentError, Tensor
from xnpy.core.errors import needs
from xnpy.core.messages import shown

if TYPE_CHECKING:
    from xnpy.onnx import Model, Port

_USUAL_LENGTH: Final = 32
_CALLS_TO_WARM_UP: Final = 3


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"needs a name, = and a value, got {text!r}")
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="FILE")
    parser.add_argument("--backend", default="cpu", help="a name, or module:Class (default: cpu)")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="cast the floats to it")
    parser.add_argument(
        "--input",
        type=_assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a .npy file or a JSON list; may be repeated (default: floats are drawn from 0 to 1, and the rest are 1)",
    )
    parser.add_argument(
        "--size",
        type=_assignment,
        action="append",
        default=[],
        metavar="AXIS=N",
        help=f"the length of a named axis; may be repeated (default: 1 for a first axis, else {_USUAL_LENGTH})",
    )
    parser.add_argument("--seed", type=int, default=0)


def _given(name: str, text: str) -> Any:
    try:
        if not text.endswith(".npy"):
            return np.asarray(json.loads(text))
        with Path(text).expanduser().open("rb") as file:
            return np.lib.format.read_array(file)
    except (ValueError, RecursionError, MemoryError) as error:
        raise ArgumentError(
            needs("run", f"--input {name!r}", "a .npy file or a JSON list", f"{text!r}: {error}")
        ) from None


def _lengths(model: "Model", given: dict[str, Any], sizes: dict[str, str]) -> dict[str, int]:
    """The length of each named axis: from --size, else from a given input that has the axis, else a default."""
    lengths, stated = dict[str, int](), dict[str, int]()
    for name, port in model.inputs.items():
        for i, axis in enumerate(port.shape or ()):
            if isinstance(axis, str):
                lengths.setdefault(axis, _USUAL_LENGTH if i else 1)
                if name in given and i < len(given[name].shape):
                    stated[axis] = given[name].shape[i]
    for axis, text in sizes.items():
        if axis not in lengths or not text.isdecimal():
            wanted = f"one of the axes {list(lengths)}, = and a whole number"
            raise ArgumentError(needs("run", "--size", wanted, repr(f"{axis}={text}")))
    return lengths | stated | {axis: int(text) for axis, text in sizes.items()}


def _made_up(name: str, port: "Port", lengths: dict[str, int], seed: int, model: "Model") -> Tensor[Any]:
    """A value for an input that was not given. Integers are 1, a valid id, count and mask in most models."""
    if port.shape is None:
        raise ArgumentError(f"run: the file does not state the rank of {name!r}, so give it with --input")
    shape = [
        lengths[axis] if isinstance(axis, str) else (_USUAL_LENGTH if i else 1) if axis is None else axis
        for i, axis in enumerate(port.shape)
    ]
    if not port.dtype.is_float:
        return xnpy.ones(shape, dtype=port.dtype, device=model.device)
    return xnpy.astype(xnpy.rand_uniform(shape, seed=seed, device=model.device), port.dtype)


def _inputs(model: "Model", options: argparse.Namespace) -> dict[str, Tensor[Any]]:
    ports, given = model.inputs, {}
    for name, text in options.input:
        if name not in ports:
            raise ArgumentError(needs("run", "the name in --input", f"one of {list(ports)}", repr(name)))
        array, dtype = _given(name, text), ports[name].dtype
        # A cast from floats to integers would drop fractions, so such an input is left for the model to refuse.
        is_cast = dtype.is_float or array.dtype.kind != "f" or not array.size
        given[name] = xnpy.asarray(array, dtype=dtype if is_cast else None, device=model.device)
    lengths = _lengths(model, given, dict(options.size))
    return {
        name: given[name] if name in given else _made_up(name, port, lengths, options.seed + i, model)
        for i, (name, port) in enumerate(ports.items())
    }


def _print_tensors(title: str, ports: dict[str, "Port"], tensors: dict[str, Tensor[Any]]) -> None:
    print(title)
    for name, x in tensors.items():
        values = x.numpy().astype(np.float64)
        extent = f", from {values.min():.4g} to {values.max():.4g}" if x.size else ""
        print(f"  {shown(name)}: {ports[name]} is {list(x.shape)}{extent}", flush=True)


def run(options: argparse.Namespace) -> int:
    try:
        from xnpy.onnx import load
    except ModuleNotFoundError as error:
        raise ArgumentError(str(error)) from None
    model = load(options.model, options.backend, options.dtype and xnpy.DType[options.dtype])
    inputs, compiled = _inputs(model, options), xnpy.compile(model)
    _print_tensors("inputs", model.inputs, inputs)
    try:
        _print_tensors("outputs", model.outputs, compiled(inputs))
    except (ArgumentError, xnpy.IndexRangeError) as error:
        if len(dict(options.input)) == len(inputs):
            raise
        raise ArgumentError(f"{error}\nIf the made-up inputs do not suit it, pass --size or --input.") from None
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", xnpy.CompileWarning)
        for _ in range(_CALLS_TO_WARM_UP):
            compiled(inputs)
    model.device.synchronize()
    start = time.perf_counter()
    compiled(inputs)
    model.device.synchronize()
    is_compiled = not any(issubclass(each.category, xnpy.CompileWarning) for each in doubts)
    how = "compiled" if is_compiled else "uncompiled, as a shape or a branch depends on data"
    print(f"\nA call takes {(time.perf_counter() - start) * 1e3:.3g} ms on {model.device.name}, {how}.\n")
    with xnpy.profile() as profile:
        compiled(inputs)
    print(profile)
    return 0
