"""Whisper's encoder and decoder."""

from typing import Any

import xnpy
from parts.checkpoint import Checkpoint
from parts.program import ExampleError, count, require, typed
from xnpy import Tensor, nn


def _norm(checkpoint: Checkpoint, name: str, width: int) -> nn.LayerNorm:
    return nn.LayerNorm(checkpoint.tensor(f"{name}.weight", width), checkpoint.tensor(f"{name}.bias", width))


class Attention:
    def __init__(self, checkpoint: Checkpoint, name: str, width: int, heads: int) -> None:
        self.heads, self.norm = heads, _norm(checkpoint, f"{name}_layer_norm", width)
        self.q, self.k, self.v, self.out = (
            checkpoint.linear(f"{name}.{part}_proj", width, width, bias=part != "k") for part in ("q", "k", "v", "out")
        )

    def _split(self, x: Tensor) -> Tensor:
        return xnpy.permute_dims(xnpy.reshape(x, (*x.shape[:2], self.heads, -1)), (0, 2, 1, 3))

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._split(self.k(x)), self._split(self.v(x))

    def __call__(
        self, x: Tensor, *, cache: nn.KVCache | None = None, memory: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Attend to `memory`, else to x itself: causally if there is a cache."""
        normed = self.norm(x)
        k, v = memory or self.keys_and_values(normed)
        if cache is not None:
            k, v = cache.append(k, v)
        attended = nn.attention(self._split(self.q(normed)), k, v, causal=cache is not None)
        return x + self.out(xnpy.reshape(xnpy.permute_dims(attended, (0, 2, 1, 3)), x.shape))


class Layer:
    def __init__(self, checkpoint: Checkpoint, settings: dict[str, Any], side: str, index: int) -> None:
        name, width, hidden = (
            f"model.{side}.layers.{index}",
            count(settings, "d_model"),
            count(settings, f"{side}_ffn_dim"),
        )
        heads = count(settings, f"{side}_attention_heads")
        if width % heads:
            raise ExampleError(f"the model's {side}_attention_heads, {heads}, does not divide its d_model, {width}")
        self.attention = Attention(checkpoint, f"{name}.self_attn", width, heads)
        if side == "decoder":
            self.cross_attention = Attention(checkpoint, f"{name}.encoder_attn", width, heads)
        self.norm = _norm(checkpoint, f"{name}.final_layer_norm", width)
        self.up = checkpoint.linear(f"{name}.fc1", hidden, width, bias=True)
        self.down = checkpoint.linear(f"{name}.fc2", width, hidden, bias=True)

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.gelu(self.up(self.norm(x))))


class Whisper:
    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        require({"model_type": settings.get("model_type")}, "model_type", "whisper")
        require(settings, "activation_function", "gelu")
        require(settings, "scale_embedding", False)
        width, self.bands, self.dtype = count(settings, "d_model"), count(settings, "num_mel_bins"), checkpoint.dtype
        self.frames, self.context = 2 * count(settings, "max_source_positions"), count(settings, "max_target_positions")
        self.convolutions = [
            nn.Conv1d(
                checkpoint.tensor(f"model.encoder.conv{stride}.weight", width, channels, 3),
                checkpoint.tensor(f"model.encoder.conv{stride}.bias", width),
                stride=stride,
                padding=1,
            )
            for stride, channels in ((1, self.bands), (2, width))
        ]
        self.sound_positions = checkpoint.tensor("model.encoder.embed_positions.weight", self.frames // 2, width)
        self.text_positions = checkpoint.tensor("model.decoder.embed_positions.weight", self.context, width)
        self.table = checkpoint.tensor("model.decoder.embed_tokens.weight", count(settings, "vocab_size"), width)
        self.head = (
            checkpoint.tensor("proj_out.weight", *self.table.shape)
            if "proj_out.weight" in checkpoint.left or not typed(settings, "tie_word_embeddings", bool, True)
            else self.table
        )
        self.encoder, self.decoder = (
            [Layer(checkpoint, settings, side, i) for i in range(count(settings, f"{side}_layers"))]
            for side in ("encoder", "decoder")
        )
        self.encoder_norm, self.decoder_norm = (
            _norm(checkpoint, f"model.{side}.layer_norm", width) for side in ("encoder", "decoder")
        )
        self.device = self.table.device
        checkpoint.finish()

    def listen(self, spectrogram: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The keys and values that each decoder layer reads from a (bands, frames) spectrogram."""
        x = xnpy.astype(spectrogram[None], self.dtype, copy=False)
        for convolution in self.convolutions:
            x = nn.gelu(convolution(x))
        x = x.mT + self.sound_positions
        for layer in self.encoder:
            x = layer.feed_forward(layer.attention(x))
        x = self.encoder_norm(x)
        return [layer.cross_attention.keys_and_values(x) for layer in self.decoder]

    def start(self) -> list[nn.KVCache]:
        return [nn.KVCache(self.context) for _ in self.decoder]

    def logits(self, ids: list[int], caches: list[nn.KVCache], heard: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Take more tokens into `caches`, and score the next one."""
        position = caches[0].length
        x = (
            nn.embedding(xnpy.asarray([ids], device=self.device), self.table)
            + self.text_positions[position : position + len(ids)]
        )
        for layer, cache, memory in zip(self.decoder, caches, heard, strict=True):
            x = layer.feed_forward(layer.cross_attention(layer.attention(x, cache=cache), memory=memory))
        return nn.linear(self.decoder_norm(x[0, -1]), self.head)
