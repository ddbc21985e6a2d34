"""Padding with PyTorch's arguments."""

import functools
from collections.abc import Sequence
from typing import Final, Literal

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import CACHE_SIZE, Shape
from xnpy.core.rules.checks import one_of
from xnpy.core.scalars import as_element
from xnpy.core.storage import S
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.padding import Amounts, Mode, padded, reach

_MODES: Final[dict[str, Mode]] = {"constant": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}


@functools.lru_cache(maxsize=CACHE_SIZE)
def _amounts(shape: Shape, pad: Shape, mode: str) -> Amounts:
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        raise ArgumentError(needs("pad", "pad", f"a pair for each of up to {len(shape)} axes", pad))
    pairs = tuple(zip(pad[0::2], pad[1::2], strict=True))[::-1]
    for axis, pair in enumerate(pairs, len(shape) - len(pairs)):
        cut = min(pair[0], 0) + min(pair[1], 0)
        if shape[axis] + cut < 0 or max(pair) > reach(_MODES[mode], shape[axis]):
            raise ArgumentError(needs("pad", f"axis {axis}", f"long enough for {mode} padding by {pair}", shape[axis]))
        if mode == "circular" and cut:
            raise ArgumentError(needs("pad", "pad", "at least 0 for circular padding", pad))
    return pairs


def pad(
    x: Tensor[S],
    /,
    pad: Sequence[int],
    *,
    mode: Literal["constant", "replicate", "reflect", "circular"] = "constant",
    value: float = 0,
) -> Tensor[S]:
    """A copy of `x` with entries added at the ends of its last axes, as PyTorch's `pad` makes it.

    `pad` lists the amounts before and after the last axis, then those for the axis before it, and so on. A negative
    amount cuts. `mode` says what the new entries hold:

    - `"constant"`: `value`.
    - `"replicate"`: the outermost entry.
    - `"reflect"`: a mirror image, without the outermost entry.
    - `"circular"`: the entries from the other end. Here no amount may be negative.
    """
    arguments.tensor("pad", "x", x)
    one_of("pad", "mode", mode, tuple(_MODES))
    amounts = _amounts(x.layout.shape, arguments.ints("pad", "pad", pad), mode)
    return padded(x, amounts, _MODES[mode], as_element("pad", "value", value, x.storage.dtype))
