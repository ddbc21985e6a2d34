"""Mat-vec on 14336 x 4096 weights in bfloat16, Q8_0 and Q4_0, rotating through 200 MB or more of each.

python benchmarks/gpu_matvec.py
"""

import argparse
import functools
from collections.abc import Callable

from ops import seconds_each

import xnpy
from xnpy import QuantFormat, Tensor, nn

FORMATS: dict[QuantFormat | None, float] = {None: 2, "q8_0": 34 / 32, "q4_0": 18 / 32}


def products(x: Tensor, weights: list[nn.Weight]) -> None:
    for weight in weights:
        nn.linear(x, weight)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device, (n, k) = xnpy.backend("cuda"), options.shape
    x = xnpy.randn((1, k), seed=0, dtype=xnpy.bfloat16, device=device)
    calls: list[Callable[[], None]] = []
    counts = [max(8, int(200e6 / (n * k * size)) + 1) for size in FORMATS.values()]
    for format, count in zip(FORMATS, counts, strict=True):
        floats = (xnpy.randn((n, k), seed=seed + 1, dtype=x.dtype, device=device) for seed in range(count))
        weights: list[nn.Weight] = [xnpy.quantize(each, format) if format else each for each in floats]
        exact = xnpy.astype(weights[0], xnpy.float32) if isinstance(weights[0], Tensor) else weights[0].dequantize()
        wanted = xnpy.sum(exact * xnpy.astype(x, xnpy.float32), axis=1)
        if not xnpy.std(xnpy.astype(nn.linear(x, weights[0])[0], xnpy.float32) - wanted) < 0.02 * xnpy.std(wanted):
            raise SystemExit(f"the {format or 'bfloat16'} product is wrong, so nothing was timed")
        calls += [functools.partial(products, x, weights), xnpy.capture(functools.partial(products, x, weights))]
    times = seconds_each(calls, device.synchronize, options.rounds)
    print(device.description)
    for way, name in enumerate(("op by op", "captured")):
        each = [seconds / count for seconds, count in zip(times[way::2], counts, strict=True)]
        for (format, size), seconds in zip(FORMATS.items(), each, strict=True):
            rate = f"{n * k * size / seconds / 1e9:5.0f} GB/s"
            print(f"{name} {format or 'bfloat16':9} {seconds * 1e6:6.1f} us {rate} {each[0] / seconds:5.2f}x bfloat16")


if __name__ == "__main__":
    main()
