"""Choosing the next token on the device, so that only its id comes back."""

from dataclasses import dataclass

import xnpy
from xnpy import Tensor, nn

NO_TOKEN = -1
"""Stands for the choice among logits that hold NaN or have overflowed, so that checking needs no second download."""


@dataclass(frozen=True)
class Sampler:
    """Temperature 0 is greedy. `top_k` 0 and `top_p` 1 keep every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __call__(self, logits: Tensor, step: int | Tensor) -> Tensor:
        """A token id or NO_TOKEN, of shape (1,), for a vector of logits."""
        # Any colder and the division would overflow, and the choice is the greedy one anyway.
        if self.temperature < 1e-20:
            # argmax prefers a NaN to any number, so the winner speaks for all the logits.
            choice = xnpy.argmax(logits, keepdims=True)
            # Times 0, an infinity is NaN too. That takes fewer kernels than `isfinite`.
            return xnpy.where(xnpy.isnan(xnpy.take(logits, choice) * 0), NO_TOKEN, choice)
        logits, ids = xnpy.astype(logits, xnpy.float32, copy=False), None
        if self.top_k or self.top_p < 1:
            logits, ids = xnpy.top_k(logits, min(self.top_k or logits.size, logits.size))
        probabilities = nn.softmax(logits / self.temperature)
        running = xnpy.cumulative_sum(probabilities, include_initial=True)
        before, through = running[:-1], running[1:]
        # The mass of the fewest tokens that reach top_p. It is NaN if the logits are unusable.
        total = xnpy.max(xnpy.where(before < max(self.top_p, 1e-30), through, 0.0))
        draw = xnpy.rand_uniform(1, seed=self.seed, offset=step, device=logits.device) * total
        choice = xnpy.argmax(through > draw, keepdims=True)
        return xnpy.where(total > 0, choice if ids is None else xnpy.take(ids, choice), NO_TOKEN)
