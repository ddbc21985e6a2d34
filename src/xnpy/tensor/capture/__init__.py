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
    """Record the ops that `function` calls, and return a function that replays them on tensors like `examples`.

    Capturing changes no tensor and has no results yet, and Python values are frozen. On replay, writes to arguments
    and to closed-over tensors reach the caller, and the results are fresh tensors. What a replay could not repeat is a
    `CaptureError`: a read-back, ops on another thread, and state that is rebound or made by the first call.
    """
    if not callable(function):
        raise DTypeError(needs("capture", "function", "callable", type(function).__name__))
    tensors = cast(tuple[Tensor[Any], ...], examples)
    for i, x in enumerate(tensors):
        arguments.tensor("capture", f"example {i}", x)
    return cast(Callable[[*Tensors], Result], Replay(record(function, tensors)))
