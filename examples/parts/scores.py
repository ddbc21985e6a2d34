"""Reading a model's logits on the host."""

import numpy as np
import numpy.typing as npt

import xnpy
from parts.program import ExampleError

Scores = npt.NDArray[np.float64]


def not_finite(which: str, dtype: xnpy.DType) -> ExampleError:
    hint = "try --dtype float32" if dtype is xnpy.float16 else "check the weights and the settings"
    return ExampleError(f"{which} are NaN or overflow {dtype}; {hint}")


def on_host(logits: xnpy.Tensor) -> Scores:
    """NaN and overflow are an error, since any choice among such logits would be arbitrary."""
    scores = np.array(logits.numpy(), np.float64)
    if not np.isfinite(scores).all():
        raise not_finite("the logits", logits.dtype)
    return scores


def log_probability(scores: Scores, index: int) -> float:
    shifted = scores - scores.max()
    return float(shifted[index] - np.log(np.exp(shifted).sum()))
