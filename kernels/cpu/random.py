"""Philox4x32-10 on 16 counters at once. A work item is their 64 words."""

import math

from xnpy.kernels.cpu import transcendental
from xnpy.kernels.cpu.lanes import fma, workspace
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, Vec, as_vec, kernel, lane_numbers, select
from xnpy.kernels.cpu.target import LANES


def philox(counters: Vec, seed: Vec, upper: Vec) -> list[Vec]:
    """The four words of each uint64 counter. `upper` is their upper 64 bits."""
    a, b = counters.to("uint32"), (counters >> 32).to("uint32")
    c, d = upper.to("uint32").splat(), (upper >> 32).to("uint32").splat()
    low_key, high_key = seed.to("uint32"), (seed >> 32).to("uint32")
    for _ in range(10):
        first, second = a.to("uint64") * 0xD2511F53, c.to("uint64") * 0xCD9E8D57
        a, c = (second >> 32).to("uint32") ^ b ^ low_key, (first >> 32).to("uint32") ^ d ^ high_key
        b, d = second.to("uint32"), first.to("uint32")
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return [a, b, c, d]


def _zip(first: Vec, second: Vec) -> Vec:
    return first.shuffle([lane // 2 + first.lanes * (lane % 2) for lane in range(2 * first.lanes)], second)


def in_order(words: list[Vec]) -> Vec:
    """The words as one vector, in which each counter's four follow those of the counter before."""
    return _zip(_zip(words[0], words[2]), _zip(words[1], words[3]))


def _sample(kind: str, samples: Pointer, position: int, item: int, seed: int, constants: tuple[float, ...]) -> None:
    counters = lane_numbers("uint64") + ((as_vec(position).to("uint64") >> 2) + item * LANES)
    words = philox(counters & (2**62 - 1), as_vec(seed), as_vec(0))
    units = [(word >> 8).to("int32").to(samples.dtype) * 2.0**-24 for word in words]
    shift, scale, least, most = constants
    if kind == "uniform":
        unclamped = [unit * scale + shift for unit in units]
        results = [select(x < least, least, select(x > most, most, x)) for x in unclamped]
    else:
        results = []
        for u, v in (units[:2], units[2:]):
            radius = (transcendental.log(u + 2.0**-24) * -2.0).intrinsic("sqrt") * scale
            results += [
                fma(radius, transcendental.sine(v * (2 * math.pi), cosine=cosine), shift) for cosine in (True, False)
            ]
    samples.store(in_order(results))


@kernel
def sample(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Data,
    offsets: Int64s,
    offset: int,
    count: int,
    seed: int,
    constants: tuple[float, float, float, float],
) -> None:
    """`constants` are the shift and the scale, then the least and the most that a uniform sample may be."""
    position, samples = offsets[0] if offsets.is_given() else offset, workspace(scratch, dst)
    for item in range(start, stop):
        _sample(kind, samples, position, item, seed, constants)
        first = item * 4 * LANES - (position & 3)
        end = min(first + 4 * LANES, count)
        for i in range(max(first, 0), end, LANES):
            (dst + i).store_part(end - i, (samples + (i - first)).load())
