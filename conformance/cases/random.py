"""The random ops."""

from collections.abc import Iterator

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Case, Literal, call, label, ordered, out
from xnpy.conformance.cases.choices import pairs
from xnpy.core.dtypes import FLOATS, float32, int64

_STREAMS = {
    "count": (1, 6, 1025),
    "seed": (0, 7, 2**63 + 2**32 + 5),
    # The third crosses into the counter's second word.
    "offset": (0, 3, 2**34 - 2, 2**63 - 3),
    "on_device": (False, True),
}


def cases() -> Iterator[Case]:
    for dtype in ordered(FLOATS):
        for op, names, ranges in (
            ("rand_uniform", ("lo", "up"), ((0.0, 1.0), (-3.3, 0.7), (-2.0, -1.0), (100.1, 101.3))),
            ("randn", ("mean", "std"), ((0.0, 1.0), (-5.0, 0.1), (2.0, 0.0))),
        ):
            for each in pairs(**_STREAMS, range=ranges):
                count, offset = each["count"], each["offset"]
                if each["on_device"]:
                    offset = Buffer(int64, 1, data.values(offset))
                options = dict(zip(names, each["range"], strict=True), count=count, seed=each["seed"], offset=offset)
                yield call(op, dtype, label(**each), out(dtype, count + 1, count % 2), **options)
            for count in (0, 70_001):
                yield call(
                    op,
                    dtype,
                    label(count=count),
                    out(dtype, count),
                    count=count,
                    seed=1,
                    **dict(zip(names, (0.0, 1.0), strict=True)),
                )
    # Philox4x32-10 of a zero counter and key, from the known-answer vectors of Random123.
    words = Literal([(word >> 8) / 2**24 for word in (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)])
    yield call("rand_uniform", float32, "known-answer", out(float32, 4), count=4, lo=0.0, up=1.0, seed=0, literal=words)
    for op, options in (("rand_uniform", {"lo": 0.0, "up": 1.0}), ("randn", {"mean": 0.0, "std": 1.0})):
        for offset in (1, 2, 3):
            # With the words that the offset skips, the last sample is the first of another vector of counters.
            count = 257 - offset
            name, dst = label("one-counter-more", offset=offset), out(float32, count)
            yield call(op, float32, name, dst, count=count, seed=7, offset=offset, **options)
