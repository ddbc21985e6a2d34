"""Real architectures on PyTorch's meta device. Most are transformers' own code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from plain_models import diffusion, vision
from plain_models.libraries import Example, torch_functions

Run = Callable[[], object]


class Architecture(NamedTuple):
    make: Callable[[int, int], Run]
    """Takes the batch, and the length or the side of each input."""
    sizes: tuple[tuple[int, int], ...]
    """The first is a usual one, and the others sweep around it."""


def _transformers(
    name: str, inputs: Callable[[int, int], dict[str, Any]], **settings: Any
) -> Callable[[int, int], Run]:
    @functools.cache
    def model() -> Any:
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings)).eval()

    return lambda batch, size: functools.partial(model(), **inputs(batch, size))


def _ids(*shape: int) -> Any:
    return torch.zeros(shape, dtype=torch.int64)


def _text(batch: int, tokens: int) -> dict[str, Any]:
    return {"input_ids": _ids(batch, tokens)}


def _padded_text(batch: int, tokens: int) -> dict[str, Any]:
    return {**_text(batch, tokens), "attention_mask": torch.ones(batch, 1, tokens, tokens, dtype=torch.bool)}


def _prompt(batch: int, tokens: int) -> dict[str, Any]:
    return {**_text(batch, tokens), "logits_to_keep": 1}


def _images(batch: int, side: int) -> dict[str, Any]:
    return {"pixel_values": torch.empty(batch, 3, side, side)}


def _speech(batch: int, tokens: int) -> dict[str, Any]:
    return {"input_features": torch.empty(batch, 80, 3000), "decoder_input_ids": _ids(batch, tokens)}


def _plain(make: Callable[..., Example], size_name: str, **sizes: int) -> Callable[[int, int], Run]:
    def made(batch: int, size: int) -> Run:
        lib = torch_functions(normal=lambda *shape, **_: torch.empty(shape), asarray=torch.tensor, is_gpu=False)
        model, inputs = make(lib, batch=batch, **{size_name: size}, **sizes)
        return functools.partial(model, *inputs)

    return made


def _sampling(batch: int, vocabulary: int) -> None:
    logits = torch.empty(batch, vocabulary)
    for k in (5, 50, 1000, vocabulary // 2, vocabulary):
        logits.topk(k)
    logits.sort(stable=True)
    logits.softmax(-1).cumsum(-1)
    F.log_softmax(logits, -1)
    logits.argmax(-1)


def _tables(batch: int, rows: int) -> None:
    table, ids = torch.empty(rows, 768), _ids(8 * batch)
    for view in (table[:, :512], table[::2], torch.empty(768, rows).mT):
        view.index_select(0, ids)
        view.index_add_(0, ids, torch.empty(8 * batch, view.shape[1]))
    table.index_add_(0, ids, torch.empty(8 * batch, 768))


def _maps(batch: int, side: int) -> None:
    """What is done to feature maps between models, with the channels first and last."""
    for x in (torch.empty(batch, 96, side, side), torch.empty(batch, side, side, 96).permute(0, 3, 1, 2)):
        x + x * x.clamp(0, 6) ** 3 + x.contiguous()
        F.leaky_relu(x, 0.2).sigmoid().softmax(1)
        F.pad(x, (3, 3, 3, 3), mode="reflect")
        for axis in (1, 3):
            x.sum(axis), x.amax(axis), x.var(axis)
    matrix = torch.empty(batch * side * 16, 1024)
    matrix.sum(0), matrix.amax(1), matrix.mT + matrix.mT, matrix.mT.exp()


def _steps(run: Callable[[int, int], None]) -> Callable[[int, int], Run]:
    return lambda batch, size: functools.partial(run, batch, size)


_SMALL_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 128256}
_EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
_TEXTS = (8, 128), (1, 27), (3, 333)
_PROMPTS = (1, 200), (1, 1), (6, 1), (1, 13)
_IMAGES = (1, 224), (8, 224), (3, 160)

ARCHITECTURES = {
    "bert": Architecture(_transformers("BertModel", _padded_text), _TEXTS),
    "gpt2": Architecture(_transformers("GPT2LMHeadModel", _prompt), _PROMPTS),
    "llama": Architecture(_transformers("LlamaForCausalLM", _prompt, **_SMALL_LLAMA), _PROMPTS),
    "phi": Architecture(_transformers("PhiForCausalLM", _prompt, hidden_size=2560), _PROMPTS[:2]),
    "vit": Architecture(_transformers("ViTModel", _images), _IMAGES[:2]),
    "swin": Architecture(_transformers("SwinModel", _images), _IMAGES[:2]),
    "convnext": Architecture(_transformers("ConvNextModel", _images), _IMAGES),
    "mobilenet": Architecture(_transformers("MobileNetV2Model", _images, tf_padding=False), _IMAGES),
    "efficientnet": Architecture(_transformers("EfficientNetModel", _images, **_EFFICIENTNET_B0), _IMAGES),
    "resnext": Architecture(_plain(vision.resnet50, "side", groups=32), _IMAGES),
    "unet": Architecture(_plain(diffusion.unet, "side", width=128), ((1, 64), (2, 32), (1, 40))),
    "whisper": Architecture(_transformers("WhisperModel", _speech), ((1, 4), (2, 20))),
    "wav2vec2": Architecture(
        _transformers("Wav2Vec2Model", lambda *shape: {"input_values": torch.empty(shape)}), ((1, 48000), (3, 9000))
    ),
    "dac": Architecture(
        _transformers("DacModel", lambda batch, samples: {"input_values": torch.empty(batch, 1, samples)}),
        ((1, 8192), (2, 2560)),
    ),
    "sampling": Architecture(_steps(_sampling), ((1, 128256), (8, 32000), (64, 4099))),
    "tables": Architecture(_steps(_tables), ((1, 30000), (32, 5000))),
    "maps": Architecture(_steps(_maps), ((4, 56), (1, 13), (2, 129))),
}
