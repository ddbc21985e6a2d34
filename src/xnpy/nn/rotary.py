"""Rotary embeddings, on (batch, heads, steps, head_dim)."""

import functools

from xnpy.core.dtypes import FLOATS, INTEGERS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Shape, broadcast_argument, dense
from xnpy.core.plans import Rope
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.tensor import allocate, flat, wrap


def per_entry(op: str, name: str, integers: Tensor[S], x: Tensor[S]) -> S:
    """A dense storage with an integer for each of x's batch entries, to which `integers` broadcasts."""
    arguments.beside(op, name, integers, x, INTEGERS)
    return flat(wrap(integers.storage, broadcast_argument(op, name, integers.layout, x.shape[:1])))


@functools.lru_cache(maxsize=CACHE_SIZE)
def rope_plan(shape: Shape, tables: Shape) -> Rope:
    batch, _, _, head_dim = Rope(shape, table_rows=0).shape
    if (
        len(tables) < 2
        or tables[:-2] not in ((), (1,), (batch,))
        or not min(head_dim, 1) <= tables[-1] <= head_dim // 2
    ):
        needed = f"of shape (rows, width) or ({batch}, rows, width), with a width up to {head_dim // 2} for x {shape}"
        raise ArgumentError(needs("rope", "cos and sin", needed, tables))
    *entries, rows, width = tables
    return Rope(shape, table_rows=rows, table_width=width, table_stride=0 if entries in ([], [1]) else rows * width)


def rope(
    x: Tensor[S], /, cos: Tensor[S], sin: Tensor[S], *, pos: int | Tensor[S] = 0, interleaved: bool = False
) -> Tensor[S]:
    """The rotary position embedding of `x`, of shape `(batch, heads, steps, head_dim)`.

    `cos` and `sin` are `(rows, width)` or `(batch, rows, width)`, and beside a half `x` may be float32. Step `i` uses
    their row `pos + i`, where `pos` is a number, or a tensor with an integer for each batch entry.

    Column `j` rotates the pair `(j, j + width)` of each head, or with `interleaved` the pair `(2 * j, 2 * j + 1)`. A
    `width` under `head_dim / 2` leaves the rest of the head as it is.
    """
    arguments.tensor("rope", "x", x, FLOATS)
    arguments.beside("rope", "cos", cos, x, PARAMETER_DTYPES[x.storage.dtype])
    arguments.beside("rope", "sin", sin, cos)
    arguments.shaped("rope", "sin", sin, cos.layout.shape)
    plan, backend = rope_plan(x.layout.shape, cos.layout.shape), x.storage.owner
    result = allocate(backend, x.storage.dtype, dense(plan.shape))
    rotate = backend.rope_i if interleaved else backend.rope
    rotate(
        result.storage,
        flat(x),
        flat(cos),
        flat(sin),
        plan=plan,
        pos=per_entry("rope", "pos", pos, x) if isinstance(pos, Tensor) else pos,
    )
    return result
