"""Drawing a token from each row of logits."""

from typing import Final

from xnpy.core.dtypes import FLOATS, float32, int64
from xnpy.core.errors import ArgumentError, IndexRangeError, needs
from xnpy.core.layout import dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import not_empty, separate, target
from xnpy.core.scalars import as_int, largest
from xnpy.core.storage import AnyBackend, Storage

REQUIREMENTS: Final = {
    "logits": "free of NaN, and not all -inf",
    "temperature": "finite and at least 0",
    "top_k": "at least 0",
    "top_p": "from 0 to 1",
    "min_p": "from 0 to 1",
}
"""What a backend checks in each row."""

_MOST: Final = 2**31 - 1
"""The most rows, and the most tokens in a row. Each number must fit one word of the generator's counter."""


def bad_row(op: str, argument: str, row: int, *_bounds: int) -> IndexRangeError:
    """The error for a row in which an argument on the device is not as `REQUIREMENTS` says."""
    return IndexRangeError(f"{op}: {argument} must be {REQUIREMENTS[argument]}, which is not so in row {row}")


def _sample(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    logits: Storage,
    rows: int,
    cols: int,
    seed: int | Storage,
    offset: int | Storage,
    temperature: float | Storage,
    top_k: int | Storage,
    top_p: float | Storage,
    min_p: float | Storage,
) -> tuple[int | Storage] | None:
    as_int(op, "rows", rows, 0, _MOST)
    as_int(op, "cols", cols, 0, _MOST)
    target(op, "dst", backend, dst, (int64,), rows)
    separate(op, "logits", backend, logits, FLOATS, rows * cols, dst, rows)
    for name, integers in ("seed", seed), ("offset", offset), ("top_k", top_k):
        if isinstance(integers, Storage):
            separate(op, name, backend, integers, (int64,), rows, dst, rows)
    for name, value, most in ("temperature", temperature, largest(float32)), ("top_p", top_p, 1), ("min_p", min_p, 1):
        if isinstance(value, Storage):
            separate(op, name, backend, value, (float32,), rows, dst, rows)
        elif not 0 <= value <= most:
            raise ArgumentError(needs(op, name, REQUIREMENTS[name], value))
    seed = seed if isinstance(seed, Storage) else as_int(op, "seed", seed, 0, 2**64 - 1)
    if not rows:
        return None
    not_empty(op, "the number of logits in a row", (cols,))
    return (seed,)


OPS = (
    Op(
        "sample",
        _sample,
        lambda rows, cols: [dense((rows,)), dense((rows, cols)), *[dense((rows,))] * 6],
        converts=("seed",),
        checks_on_device=tuple(REQUIREMENTS),
        error_for=bad_row,
        runs_on_host=True,
    ),
)
