"""Choosing tokens on the device."""

from typing import TypeVar

from xnpy.core.dtypes import FLOATS, INTEGERS, NUMBERS, DType, float32, int64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import dense
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.casts import astype
from xnpy.tensor.random import without_a_seed
from xnpy.tensor.tensor import allocate, flat

Number = TypeVar("Number", int, float)


def sample(
    logits: Tensor[S],
    /,
    *,
    seed: int | Tensor[S] | None = None,
    offset: int | Tensor[S] = 0,
    temperature: float | Tensor[S] = 1.0,
    top_k: int | Tensor[S] = 0,
    top_p: float | Tensor[S] = 1.0,
    min_p: float | Tensor[S] = 0.0,
) -> Tensor[S]:
    """Draw an int64 token from each row of `logits`, of shape `(rows, vocabulary)`, on the device.

    Each option is a number, or a tensor of shape `(rows,)`. These apply in order:

    - `temperature` divides the logits. With 0, the largest wins.
    - `top_k` keeps so many tokens, or all if it is 0. Of equal logits it keeps the first.
    - `top_p` keeps the fewest tokens that hold this share of the probability.
    - `min_p` keeps the tokens with at least this share of the largest probability.

    Without a `seed`, each call draws afresh. With one, give each step another `offset`. With a seed for each row, a
    row's token depends neither on its place nor on the other rows. A row with a NaN, or with only `-inf`, raises by the
    next read-back.
    """
    op = "sample"
    arguments.tensor(op, "logits", logits, FLOATS)
    if logits.ndim != 2:
        raise ArgumentError(needs(op, "logits", "of shape (rows, vocabulary)", logits.shape))
    backend, (rows, cols) = logits.storage.owner, logits.layout.shape

    def option(name: str, value: Number | Tensor[S], dtype: DType) -> Number | S:
        if not isinstance(value, Tensor):
            return value
        arguments.beside(op, name, value, logits, NUMBERS if dtype.is_float else INTEGERS)
        arguments.shaped(op, name, value, (rows,))
        return flat(astype(value, dtype, copy=False))

    step = option("offset", offset, int64)
    key, step = without_a_seed(op, backend, step, rows) if seed is None else (option("seed", seed, int64), step)
    result = allocate(backend, int64, dense((rows,)))
    backend.sample(
        result.storage,
        flat(logits),
        rows=rows,
        cols=cols,
        seed=key,
        offset=step,
        temperature=option("temperature", temperature, float32),
        top_k=option("top_k", top_k, int64),
        top_p=option("top_p", top_p, float32),
        min_p=option("min_p", min_p, float32),
    )
    return result
