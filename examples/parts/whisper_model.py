"""Whisper's encoder and decoder."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import xnpy
from parts.checkpoint import Checkpoint
from parts.program import ExampleError
from parts.settings import count, require, require_value, typed
from xnpy import Tensor, nn

KeysAndValues: TypeAlias = tuple[Tensor, Tensor]


@dataclass
class Text:
    """What the decoder has read: a cache for each layer, with `length` steps in use."""

    caches: list[KeysAndValues]
    length: int = 0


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

    def keys_and_values(self, x: Tensor) -> KeysAndValues:
        return self._split(self.k(x)), self._split(self.v(x))

    def _attend(self, normed: Tensor, k: Tensor, v: Tensor, length: Tensor | None = None) -> Tensor:
        attended = nn.attention(self._split(self.q(normed)), k, v, kv_len=length)
        return self.out(xnpy.reshape(xnpy.permute_dims(attended, (0, 2, 1, 3)), normed.shape))

    def __call__(self, x: Tensor, memory: KeysAndValues | None = None) -> Tensor:
        """Attend to `memory`, else to x itself."""
        normed = self.norm(x)
        return x + self._attend(normed, *(memory or self.keys_and_values(normed)))

    def step(self, x: Tensor, cache: KeysAndValues, position: Tensor) -> Tensor:
        """Put one token into the cache, and attend to that."""
        normed = self.norm(x)
        for old, new in zip(cache, self.keys_and_values(normed), strict=True):
            xnpy.scatter_set(old, position, new, axis=2)
        return x + self._attend(normed, *cache, position + 1)


class Layer:
    def __init__(self, checkpoint: Checkpoint, settings: dict[str, Any], side: str, index: int) -> None:
        name = f"model.{side}.layers.{index}"
        width = count(settings, "d_model")
        hidden = count(settings, f"{side}_ffn_dim")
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
        require_value("model_type", settings.get("model_type"), "whisper")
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

    def listen(self, spectrogram: Tensor) -> list[KeysAndValues]:
        """The keys and values that each decoder layer reads from a (bands, frames) spectrogram."""
        x = xnpy.astype(spectrogram[None], self.dtype, copy=False)
        for convolution in self.convolutions:
            x = nn.gelu(convolution(x))
        x = x.mT + self.sound_positions
        for layer in self.encoder:
            x = layer.feed_forward(layer.attention(x))
        x = self.encoder_norm(x)
        return [layer.cross_attention.keys_and_values(x) for layer in self.decoder]

    def start(self) -> Text:
        heads = self.decoder[0].attention.heads
        shape = (len(self.decoder), 2, 1, heads, self.context, self.table.shape[1] // heads)
        return Text([(k, v) for k, v in xnpy.empty(shape, dtype=self.dtype, device=self.device)])

    def logits(self, ids: list[int], text: Text, heard: list[KeysAndValues]) -> Tensor:
        """Take more tokens into `text`, and score the next one."""
        for each in ids:
            # With the position in a tensor, every step is the same call to `compile`.
            token, position = xnpy.asarray([[each], [text.length]], device=self.device)
            logits = self._step(token, position, text.caches, heard)
            text.length += 1
        return logits

    @xnpy.compile
    def _step(self, token: Tensor, position: Tensor, caches: list[KeysAndValues], heard: list[KeysAndValues]) -> Tensor:
        x = (nn.embedding(token, self.table) + nn.embedding(position, self.text_positions))[None]
        for layer, cache, memory in zip(self.decoder, caches, heard, strict=True):
            x = layer.feed_forward(layer.cross_attention(layer.attention.step(x, cache, position), memory))
        return nn.linear(self.decoder_norm(x[0, 0]), self.head)
