"""Time the composed array and `nn` functions beside PyTorch eager, in one run. Results are checked first.

python benchmarks/array_functions.py --backend cuda --dtype bfloat16
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peers import Peers
from turns import seconds_each

import xnpy
from xnpy import nn

Function = Callable[..., Any]


class Row(NamedTuple):
    name: str
    inputs: list[torch.Tensor]
    ours: Function
    theirs: Function | None = None
    """None if both libraries spell it alike."""


def _named(name: str, inputs: list[torch.Tensor], note: str = "", theirs: str = "", **options: Any) -> Row:
    ours, peer = (nn, F) if hasattr(nn, name) and not hasattr(xnpy, name) else (xnpy, torch)
    renamed = {"dim" if key == "axis" else key: value for key, value in options.items()}
    functions = (
        functools.partial(getattr(ours, name), **options),
        functools.partial(getattr(peer, theirs or name), **renamed),
    )
    return Row(f"{name} {note}".strip(), inputs, *functions)


def elementwise(rows: int) -> Iterator[Row]:
    x, y, unit = torch.randn(rows, 1024), torch.randn(rows, 1024), torch.rand(rows, 1024) * 0.98
    for name in [
        "expm1",
        "tan",
        "atan",
        "sinh",
        "cosh",
        "asinh",
        "trunc",
        "signbit",
        "softplus",
        "hardswish",
        "hardsigmoid",
        "mish",
        "glu",
    ]:
        yield _named(name, [x])
    for name in ["log1p", "log2", "log10", "asin", "acos", "atanh"]:
        yield _named(name, [unit + 0.01])
    yield _named("acosh", [unit + 1])
    for name in ["atan2", "copysign", "hypot", "logaddexp", "nextafter", "remainder", "floor_divide"]:
        yield _named(name, [x, y.abs() + 0.1])
    yield _named("pow", [unit, y.abs()])
    yield Row("10000 ** x", [unit], lambda x: 10000**x)
    yield _named("prelu", [x.view(-1, 64, 32, 32), torch.rand(64)])
    yield Row("where, two scalars", [x > 0], lambda c: xnpy.where(c, 0.0, -1e9), lambda c: torch.where(c, 0.0, -1e9))
    words, counts = torch.randint(1 << 30, x.shape, dtype=torch.int32), torch.randint(9, x.shape, dtype=torch.int32)
    for name in ("bitwise_and", "bitwise_left_shift", "bitwise_right_shift", "pow"):
        yield _named(name, [words, counts], "int32")
    yield _named("bitwise_invert", [words], theirs="bitwise_not")


def along_axes(rows: int) -> Iterator[Row]:
    x = torch.randn(rows, 1024)
    for axis in (0, 1):
        yield _named("prod", [1 + x / 1000], f"axis {axis}", axis=axis)
        yield _named("cumulative_prod", [1 + x / 1000], f"axis {axis}", "cumprod", axis=axis)
        yield _named("diff", [x], f"axis {axis}", axis=axis)
        yield _named("normalize", [x], f"axis {axis}", axis=axis)
        yield _named("count_nonzero", [x.relu()], f"axis {axis}", axis=axis)
        yield Row(
            f"roll axis {axis}",
            [x],
            functools.partial(xnpy.roll, shift=3, axis=axis),
            functools.partial(torch.roll, shifts=3, dims=axis),
        )
    yield _named("prod", [1 + x.view(-1, 16) / 1000], "short rows", axis=1)
    yield Row("vecdot", [x, x.flip(0)], xnpy.vecdot, torch.linalg.vecdot)
    yield Row("pad", [x], lambda x: xnpy.pad(x, 2), lambda x: F.pad(x, (2, 2, 2, 2)))
    yield Row("split", [x], lambda x: xnpy.split(x, 4, 1)[1], lambda x: x.tensor_split(4, 1)[1])
    heads = torch.randn(rows // 512, 512, 12, 64)
    for equation, inputs in (
        ("bqhd,bkhd->bhqk", [heads, heads.flip(1)]), ("bshd,hde->bse", [heads, torch.randn(12, 64, 768)]),
        ("ij,ij->i", [x, x]), ("i,j->ij", [x[:, 0].clone(), x[0]]),
    ):  # fmt: skip
        yield Row(f"einsum {equation}", inputs, *(functools.partial(each.einsum, equation) for each in (xnpy, torch)))
    yield Row("tensordot", [heads, torch.randn(12, 64, 256)], xnpy.tensordot, torch.tensordot)


def _assigned(x: Any, key: Any, value: Any) -> Any:
    x[key] = value
    return x


def by_data(rows: int) -> Iterator[Row]:
    x, ids, columns = torch.randn(rows, 1024), torch.randperm(rows), torch.randint(1024, (rows,))
    yield Row("x[ids]", [x, ids], lambda x, ids: x[ids])
    yield Row("x[:, ids]", [x, torch.randperm(1024)], lambda x, ids: x[:, ids])
    yield Row("x[ids, ids], few", [x, ids, columns], lambda x, *ids: x[ids])
    yield Row("x[ids, ids], many", [x, ids[:, None], torch.randperm(1024)], lambda x, *ids: x[ids])
    yield Row("x[ids] = y", [x.clone(), ids, x], _assigned)
    for share in (0.01, 0.5):
        mask = torch.rand(x.shape) < share
        yield Row(f"x[mask] {share}", [x, mask], lambda x, mask: x[mask])
        yield Row(f"x[mask] = y {share}", [x.clone(), mask, x[mask] * 2], _assigned)
        yield Row(f"nonzero {share}", [mask], xnpy.nonzero, functools.partial(torch.nonzero, as_tuple=True))
    yield Row("x[mask] = 0", [x.clone(), x > 0], lambda x, mask: _assigned(x, mask, 0.0))
    labels = torch.randint(50_000, (rows * 128,))
    yield Row("unique_values", [labels], xnpy.unique_values, torch.unique)
    yield Row("unique_counts", [labels], xnpy.unique_counts, functools.partial(torch.unique, return_counts=True))
    yield Row("unique_inverse", [labels], xnpy.unique_inverse, functools.partial(torch.unique, return_inverse=True))
    yield _named("searchsorted", [torch.randn(50_000).sort().values, x[: rows // 8]])
    yield Row(
        "repeat", [x, columns % 3], lambda x, n: xnpy.repeat(x, n, axis=0), lambda x, n: x.repeat_interleave(n, 0)
    )
    yield _named("one_hot", [columns], num_classes=1024)


def images(batch: int) -> Iterator[Row]:
    maps, photos = torch.randn(batch, 128, 56, 56), torch.randn(batch, 3, 480, 640)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        yield _named("interpolate", [maps], f"{mode} up", size=(100, 112), mode=mode)
    for mode in ("bilinear", "bicubic"):
        yield _named("interpolate", [photos], f"{mode} down", size=224, mode=mode)
        yield _named("interpolate", [photos], f"{mode} antialias", size=224, mode=mode, antialias=True)
    yield _named("interpolate", [torch.randn(1, 768, 37, 37)], "positions", size=(16, 22), mode="bicubic")
    signals = torch.randn(batch, 256, 2000)
    yield _named("interpolate", [signals], "linear", scale_factor=2.5, mode="linear")
    for kind in ("avg", "max"):
        yield _named(f"{kind}_pool1d", [signals], kernel_size=3, stride=2, padding=1)
        yield _named(f"{kind}_pool2d", [maps], "ceil_mode", kernel_size=3, stride=2, ceil_mode=True)
        yield _named(f"adaptive_{kind}_pool1d", [signals], output_size=300)
        for size in (1, 6, 7):
            yield _named(f"adaptive_{kind}_pool2d", [maps], f"to {size}", output_size=size)
    yield _named("avg_pool2d", [maps], "without padding", kernel_size=3, stride=1, padding=1, count_include_pad=False)
    yield _named("conv2d", [maps, torch.randn(128, 128, 2, 2) / 20], "same", padding="same")
    yield _named("instance_norm", [maps])
    yield _named("pixel_shuffle", [maps], upscale_factor=2)


def _recurrent(kind: str, steps: int, batch: int, size: int, bidirectional: bool) -> Row:
    module = getattr(torch.nn, kind)(size, size, bidirectional=bidirectional)
    names = list(module.state_dict())
    ported: dict[str, Any] = {}

    def ours(x: Any, *weights: Any) -> Any:
        if not ported:
            ported[kind] = getattr(nn, kind).load(dict(zip(names, weights, strict=True)), "")
        return ported[kind](x)[0]

    def theirs(x: Any, *_: Any) -> Any:
        if (module.weight_ih_l0.device, module.weight_ih_l0.dtype) != (x.device, x.dtype):
            module.to(x)
        return module(x)[0]

    inputs = [torch.randn(steps, batch, size), *(each.clone() for each in module.state_dict().values())]
    return Row(kind + " both ways" * bidirectional, inputs, ours, theirs)


def rows(gpu: bool) -> Iterator[Row]:
    for family in (elementwise, along_axes, by_data):
        yield from family(32_768 if gpu else 2048)
    yield from images(32 if gpu else 2)
    for kind in ("LSTM", "GRU"):
        yield _recurrent(kind, 200, 1, 256, True)
        yield _recurrent(kind, 100, 32, 512, False)


def speedup(peers: Peers, row: Row, rounds: int) -> tuple[float, float]:
    """Over PyTorch, and xnpy's seconds."""
    dtype = getattr(torch, peers.dtype.name)
    theirs = [x.to(peers.peer, dtype if x.is_floating_point() else x.dtype) for x in row.inputs]
    ours = [xnpy.from_dlpack(x, device=peers.device, copy=True) for x in theirs]
    calls = functools.partial(row.ours, *ours), functools.partial(row.theirs or row.ours, *theirs)
    # PyTorch's half kernels may round at every step.
    wanted = (row.theirs or row.ours)(
        *(x.float() if x.is_floating_point() and row.name != "nextafter" else x for x in theirs)
    )
    found = calls[0]()
    for mine, peer in zip(*(each if isinstance(each, tuple) else (each,) for each in (found, wanted)), strict=True):
        error = float((torch.from_dlpack(mine.copy()).double() - peer.double()).norm() / peer.double().norm())
        if not error < max(2.0 ** (3 - peers.dtype.precision), 1e-4):
            raise SystemExit(f"{row.name}: the results differ by {error:.1e}, so nothing was timed")
    mine, peer = seconds_each(calls, peers.wait, rounds, 0.02, rests=not peers.gpu)
    return peer / mine, mine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16", "float64"])
    parser.add_argument("-k", dest="keywords", action="append", help="only the rows whose name contains this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    peers = Peers(options.backend, options.dtype)
    print(f"{peers.device.description}; {options.dtype}; torch {torch.__version__}")
    ratios = {}
    with torch.no_grad():
        for row in rows(peers.gpu):
            if any(keyword in row.name for keyword in options.keywords or [""]):
                name = f"{row.name} {'x'.join(map(str, row.inputs[0].shape))}"
                try:
                    ratios[name], seconds = speedup(peers, row, options.rounds)
                    print(f"{name:58} {seconds * 1e6:8.0f} us {ratios[name]:6.2f}x", flush=True)
                except NotImplementedError as error:
                    print(f"{name:58} {error}")
    slow = ", ".join(
        f"{name} {ratio:.2f}x" for name, ratio in sorted(ratios.items(), key=lambda each: each[1]) if ratio < 0.8
    )
    mean = statistics.geometric_mean(ratios.values())
    print(f"{len(ratios)} rows, geometric mean {mean:.2f}x; under 0.8: {slow or 'none'}")


if __name__ == "__main__":
    main()
