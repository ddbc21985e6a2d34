"""Models as people write them, with nothing fused by hand. Each is written once, for xnpy and for PyTorch.

model, inputs = build("resnet-50", xnpy_library(xnpy.backend("cpu"), xnpy.float32))
xnpy.compile(model)(*inputs)
"""

from collections.abc import Callable
from typing import NamedTuple

from plain_models import audio, diffusion, text, vision
from plain_models.libraries import Example, Library, torch_library, xnpy_library

__all__ = ["MODELS", "build", "torch_library", "xnpy_library"]


class Model(NamedTuple):
    make: Callable[..., Example]
    on_gpu: dict[str, int]
    on_cpu: dict[str, int]


MODELS = {
    "bert-batch": Model(text.bert, {"batch": 64, "tokens": 256}, {"batch": 4, "tokens": 64}),
    "bert-sentence": Model(text.bert, {"batch": 1, "tokens": 27}, {"batch": 1, "tokens": 27}),
    "llama-prefill": Model(
        text.llama,
        {"tokens": 2048, "depth": 16, "width": 2048, "inner": 8192, "kv_heads": 8},
        {"tokens": 128, "depth": 30, "width": 576, "inner": 1536, "kv_heads": 3},
    ),
    "vit": Model(vision.vit, {"batch": 64, "width": 768}, {"batch": 3, "width": 384}),
    "resnet-50": Model(vision.resnet50, {"batch": 64}, {"batch": 4}),
    "convnext": Model(vision.convnext_tiny, {"batch": 64}, {"batch": 2}),
    "mobilenet": Model(vision.mobilenet_v2, {"batch": 128}, {"batch": 8}),
    "dit": Model(
        diffusion.transformer,
        {"batch": 4, "tokens": 1024, "depth": 12, "width": 1024},
        {"batch": 2, "tokens": 256, "depth": 8, "width": 384},
    ),
    "unet": Model(diffusion.unet, {"batch": 8, "side": 64, "width": 192}, {"batch": 1, "side": 64, "width": 64}),
    "codec": Model(
        audio.codec, {"batch": 4, "samples": 65536, "width": 64}, {"batch": 1, "samples": 24576, "width": 32}
    ),
}


def build(name: str, lib: Library, **sizes: int) -> Example:
    """A model and its inputs, in the sizes for the library's device but for those that are given."""
    make, on_gpu, on_cpu = MODELS[name]
    return make(lib, **(on_gpu if lib.is_gpu else on_cpu) | sizes)
