"""Choosing the next token on the device, so that only its id comes back."""

from dataclasses import dataclass

import xnpy
from xnpy import Tensor, nn

NO_TOKEN = -1
"""The id for a row whose logits hold NaN or have overflowed. So checking them needs no second read-back."""


@dataclass(frozen=True)
class Sampler:
    """Temperature 0 is greedy. `top_k` 0, `top_p` 1 and `min_p` 0 keep every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def __call__(self, logits: Tensor, step: int | Tensor, seeds: Tensor | None = None) -> Tensor:
        """A token id or NO_TOKEN for each row of (rows, vocabulary). `seeds` gives each row a seed of its own."""
        # Dividing by so small a temperature would overflow, and would pick the largest logit anyway.
        if self.temperature < 1e-20:
            # argmax prefers a NaN to any number, so only the winning logit needs to be checked.
            choice = xnpy.argmax(logits, axis=-1, keepdims=True)
            # Times 0, an infinity is NaN too. That takes fewer kernels than `isfinite`.
            return xnpy.where(xnpy.isnan(xnpy.take_along_axis(logits, choice, axis=-1) * 0), NO_TOKEN, choice)[:, 0]
        # For a NaN, `sample` would make the next read-back raise, and the good tokens in it would be lost.
        usable = xnpy.isfinite(xnpy.max(logits, axis=-1, keepdims=True))
        choice = nn.sample(
            xnpy.where(usable, logits, 0.0),
            seed=self.seed if seeds is None else seeds,
            offset=step,
            temperature=self.temperature,
            top_k=min(self.top_k, logits.shape[-1]),
            top_p=self.top_p,
            min_p=self.min_p,
        )
        return xnpy.where(usable[:, 0], choice, NO_TOKEN)
