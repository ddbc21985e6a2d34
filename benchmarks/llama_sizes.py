"""The sizes of published models of Llama's kind, for benchmarks with random weights."""

from typing import Any, NamedTuple


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int

    def settings(self) -> dict[str, Any]:
        """Under transformers' names."""
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
        }


MODELS = {
    "Llama-3.1-8B": Sizes(32, 4096, 14336, 32, 8, 128, 128_256),
    "Llama-3.2-1B": Sizes(16, 2048, 8192, 32, 8, 64, 128_256),
    "Qwen2.5-0.5B": Sizes(24, 896, 4864, 14, 2, 64, 151_936),
    "SmolLM2-135M": Sizes(30, 576, 1536, 9, 3, 64, 49_152),
    "tiny": Sizes(2, 128, 256, 4, 2, 32, 1000),
}
