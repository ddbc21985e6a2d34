"""Record a function of tensors once, and replay it without running its Python again."""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple, cast

from xnpy.core.errors import DTypeError, needs
from xnpy.tensor import arguments
from xnpy.tensor.capture.recording import record
from xnpy.tensor.capture.replay import Replay
from xnpy.tensor.tensor import Tensor

Tensors = TypeVarTuple("Tensors")
Result = TypeVar("Result")


def capture(function: Callable[[*Tensors], Result], /, *examples: *Tensors) -> Callable[[*Tensors], Result]:
    """Record the ops that `function` calls on the tensors `examples`, and return a function that replays them.

    The replay takes tensors with the examples' shapes, dtypes and device, and runs none of the function's Python, so
    Python values are frozen. Its results are fresh tensors, and its writes to arguments and to outside tensors reach
    the caller. Capturing itself changes no tensor, and has no results.

    What a replay could not repeat is a `CaptureError`: a read-back, ops on another thread, and state that the function
    rebinds or makes in its first call. Most programs want `compile`, which also fuses ops and follows changes of shapes
    and state.
    """
    if not callable(function):
        raise DTypeError(needs("capture", "function", "callable", type(function).__name__))
    tensors = cast(tuple[Tensor[Any], ...], examples)
    for i, x in enumerate(tensors):
        arguments.tensor("capture", f"example {i}", x)
    return cast(Callable[[*Tensors], Result], Replay(record(function, tensors)))
