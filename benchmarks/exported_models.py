"""ONNX files whose axes vary: published ones, and architectures from transformers with seeded weights."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Inputs: TypeAlias = dict[str, Any]
Sizes: TypeAlias = dict[str, Any]

_WORDS = 500


def _text(batch: int, length: int) -> Inputs:
    """Each row is padded more than the one before."""
    lengths = np.linspace(length, length // 2, batch)[:, None]
    ids = np.random.default_rng(length).integers(3, _WORDS, (batch, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < lengths).astype(np.int64)}


def _normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _images(batch: int, side: int) -> Inputs:
    return {"pixel_values": _normal(batch, 3, side, side)}


def _speech(batch: int, length: int) -> Inputs:
    return {"input_values": _normal(batch, length)}


def _transcribing(batch: int, length: int) -> Inputs:
    return {"input_features": _normal(batch, 80, 3000), "decoder_input_ids": _text(batch, length)["input_ids"]}


def _translating(batch: int, length: int) -> Inputs:
    return _text(batch, length) | {"decoder_input_ids": _text(batch, length // 2)["input_ids"]}


def _sentences(batch: int, length: int) -> Inputs:
    return _text(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def _phonemes(batch: int, length: int) -> Inputs:
    """The first scale and the last are those of the noise."""
    ids = _text(batch, length)["input_ids"] % 120
    return {"input": ids, "input_lengths": np.full(batch, length), "scales": np.array([0, 1, 0], np.float32)}


class Published(NamedTuple):
    repository: str
    file: str
    inputs: Callable[[int, int], Inputs]
    usual: tuple[int, int]

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repository, self.file))


PUBLISHED = {
    "minilm": Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", _sentences, (4, 64)),
    "minilm-int8": Published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", _sentences, (4, 64)),
    "piper": Published(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", _phonemes, (1, 100)
    ),
}


class Architecture(NamedTuple):
    model: str
    inputs: Callable[[int, int], Inputs]
    usual: tuple[int, int]
    """A batch, and a length or side."""
    real: Sizes
    """Where a published model differs from the configuration's defaults."""
    tiny: Sizes
    fixed_side: int | None = None
    options: Sizes = {}  # noqa: RUF012
    """What its export needs."""


_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_DECODER = _ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": _WORDS}
_SMOLLM = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "intermediate_size": 1536}
_WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}

ARCHITECTURES = {
    "bert": Architecture("BertModel", _text, (2, 128), {}, _ENCODER),
    "distilbert": Architecture(
        "DistilBertModel", _text, (1, 24), {}, {"dim": 32, "n_heads": 2, "n_layers": 2, "hidden_dim": 48}
    ),
    "t5": Architecture(
        "T5Model",
        _translating,
        (2, 96),
        {},
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1},
        options={"dynamo": False, "opset_version": 17},
    ),
    "gpt2": Architecture(
        "GPT2LMHeadModel", _text, (1, 128), {}, {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": _WORDS}
    ),
    "llama": Architecture("LlamaModel", _text, (1, 128), _SMOLLM | {"num_key_value_heads": 3}, _DECODER),
    "vit": Architecture("ViTModel", _images, (1, 224), {}, _ENCODER, 224),
    "resnet": Architecture(
        "ResNetForImageClassification",
        _images,
        (2, 224),
        {},
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
    ),
    "convnext": Architecture(
        "ConvNextModel", _images, (1, 224), {}, {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2}
    ),
    "mobilenet": Architecture("MobileNetV2Model", _images, (4, 224), {}, {"depth_multiplier": 0.1}, 224),
    "whisper": Architecture("WhisperModel", _transcribing, (1, 16), {}, _WHISPER | {"d_model": 32}),
    "wav2vec2": Architecture("Wav2Vec2Model", _speech, (1, 48_000), {}, _ENCODER | {"conv_dim": [8] * 7}),
}


def export(name: str, path: Path, *, is_tiny: bool = False, **options: Any) -> None:
    """The options go to `torch.onnx.export`."""
    import torch
    import transformers

    architecture = ARCHITECTURES[name]
    kind, sizes = getattr(transformers, architecture.model), architecture.tiny if is_tiny else architecture.real
    torch.manual_seed(0)
    model, inputs = (
        kind(kind.config_class(**sizes, use_cache=False)).eval(),
        architecture.inputs(2, architecture.usual[1]),
    )
    for key, weight in model.named_parameters():
        # Biases start as 0 and gains as 1, which an exporter would drop.
        weight.data += 0.02 * torch.randn_like(weight) * (weight.ndim == 1 or "token" in key)
        if weight.ndim == 4:
            # With this gain, values neither fade nor saturate over many convolutions.
            torch.nn.init.normal_(weight, std=1.25 / weight[0].numel() ** 0.5)

    class FirstOutput(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(inputs, values, strict=True)))[0]

    sides = {} if architecture.fixed_side else {2: "height", 3: "width"}
    own = {"pixel_values": sides, "input_features": {}, "decoder_input_ids": {1: "steps"}}
    axes = {key: {0: "batch"} | own.get(key, {1: "length"}) for key in inputs}
    options = architecture.options | options
    options |= {"dynamic_shapes": (tuple(axes.values()),)} if options.get("dynamo", True) else {"dynamic_axes": axes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        examples = tuple(map(torch.from_numpy, inputs.values()))
        torch.onnx.export(FirstOutput().eval(), examples, path, input_names=list(inputs), verbose=False, **options)
