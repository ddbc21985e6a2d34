"""Decoding on a GPU with Llama-8B's shapes and random weights, in 4 bits and in bfloat16.

python benchmarks/decode_quantized.py

A step is compiled, and its tokens are read on the host before the next one.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import numpy as np
from gpu_quantized import seeded_weight
from llama_sizes import MODELS
from peers import copy_rate
from turns import medians, rate

import xnpy
from parts.checkpoint import Checkpoint
from parts.llama_config import Config
from parts.llama_model import Llama
from xnpy import QuantFormat, QuantizedTensor, nn
from xnpy.core.formats import QUANT_FORMATS, packed_bytes

PROMPT_TOKENS, STEPS = 32, 128


def random_model(name: str, format: QuantFormat | None) -> tuple[Llama, int]:
    """The model, and the bytes of weights that a step reads."""
    layers, width, hidden, heads, kv_heads, head_dim, vocabulary = MODELS[name]
    config = Config(
        *MODELS[name],
        context=8192,
        eps=1e-5,
        frequencies=5e5 ** -(np.arange(0, head_dim, 2) / head_dim),
        interleaved=False,
        tied=True,
    )
    of_layer = {
        "self_attn.q": (heads * head_dim, width),
        "self_attn.k": (kv_heads * head_dim, width),
        "self_attn.v": (kv_heads * head_dim, width),
        "self_attn.o": (width, heads * head_dim),
        "mlp.gate": (hidden, width),
        "mlp.up": (hidden, width),
        "mlp.down": (width, hidden),
    }
    shapes = {f"model.layers.{i}.{part}_proj": shape for i in range(layers) for part, shape in of_layer.items()}
    shapes["model.embed_tokens"] = vocabulary, width
    norms = [f"model.layers.{i}.{part}_layernorm" for i in range(layers) for part in ("input", "post_attention")]
    drawn = functools.cache(seeded_weight)

    def matrix(n: int, k: int) -> nn.Weight:
        if format:
            return QuantizedTensor(drawn(format, n, k).packed.copy(), format)
        return xnpy.randn((n, k), dtype=xnpy.bfloat16, device="cuda") * 0.01

    weights = {f"{key}.weight": matrix(*shape) for key, shape in shapes.items()}
    weights |= {f"{key}.weight": xnpy.ones(width, device="cuda") for key in (*norms, "model.norm")}
    count = sum(n * k for n, k in shapes.values())
    return Llama(config, Checkpoint(weights, xnpy.bfloat16)), packed_bytes(format, count) if format else 2 * count


def decoder(model: Llama, batch: int) -> Callable[[], float]:
    """A function that decodes, and gives its steps for each second."""
    state, tokens = model.start(PROMPT_TOKENS + STEPS, batch), xnpy.ones((batch, 1), dtype=xnpy.int64, device="cuda")
    hidden = model.hidden(xnpy.ones((batch, PROMPT_TOKENS), dtype=xnpy.int64, device="cuda"), state)
    if not np.isfinite(xnpy.sum(xnpy.astype(hidden, xnpy.float32)).item()):
        raise SystemExit("the model's values are not finite, so nothing was timed")

    @xnpy.compile
    def step() -> None:
        tokens[...] = xnpy.argmax(model.logits(model.hidden(tokens, state)), axis=-1)

    def decode() -> None:
        state.lengths[...] = PROMPT_TOKENS
        for _ in range(STEPS):
            step()
            tokens.numpy()

    return functools.partial(rate, STEPS, decode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Llama-3.1-8B")
    parser.add_argument("--formats", nargs="+", choices=QUANT_FORMATS, default=("q4_0", "q4_k"))
    parser.add_argument("--batches", type=int, nargs="+", default=(1, 8, 32))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    formats, copied = (None, *options.formats), copy_rate("cuda", options.rounds)
    models = [random_model(options.model, format) for format in formats]
    print(f"{xnpy.backend('cuda').description}; copy rate {copied / 1e12:.2f} TB/s")
    for batch in options.batches:
        rates = medians([decoder(model, batch) for model, _ in models], options.rounds)
        for format, (_, size), steps in zip(formats, models, rates, strict=True):
            shares = f"{steps * size / copied:.1%} of the copy rate, {steps / rates[0]:.2f}x bfloat16"
            print(f"batch {batch:2} {format or 'bfloat16':8} {steps:5.0f} steps/s, {shares}")


if __name__ == "__main__":
    main()
