"""Classify an image with one of timm's plain ResNets.

python examples/resnet.py photo.jpg
"""

import argparse
import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

import xnpy
from parts import program
from parts.checkpoint import Checkpoint
from parts.program import ExampleError, in_range, require
from xnpy import Tensor, nn

IMAGENET_NAMES = "microsoft/resnet-50"
"""timm's models do not carry the names of ImageNet's classes, and this model's configuration does."""


def _folded(checkpoint: Checkpoint, convolution: str, norm: str, stride: int) -> nn.Conv2d:
    """A convolution with the batch norm after it folded into its weight and bias."""
    weight = checkpoint.tensor(f"{convolution}.weight", dtype=checkpoint.dtype.compute)
    gain, shift, mean, variance = (
        checkpoint.tensor(f"{norm}.{part}", len(weight), dtype=weight.dtype)
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain * xnpy.rsqrt(variance + 1e-5)
    weight, bias = (
        xnpy.astype(x, checkpoint.dtype) for x in (weight * scale[:, None, None, None], shift - mean * scale)
    )
    return nn.Conv2d(weight, bias, stride=stride, padding=weight.shape[-1] // 2)


class Block:
    def __init__(self, checkpoint: Checkpoint, name: str, stride: int) -> None:
        # A basic block has two convolutions and a bottleneck three. In both, the first 3x3 one takes the stride.
        strides = (1, stride, 1) if f"{name}.conv3.weight" in checkpoint.left else (stride, 1)
        self.path = [_folded(checkpoint, f"{name}.conv{i}", f"{name}.bn{i}", each) for i, each in enumerate(strides, 1)]
        projects = f"{name}.downsample.0.weight" in checkpoint.left
        self.shortcut = (
            _folded(checkpoint, f"{name}.downsample.0", f"{name}.downsample.1", stride) if projects else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for convolution in self.path[:-1]:
            y = nn.relu(convolution(y))
        return nn.relu(self.path[-1](y) + (self.shortcut(x) if self.shortcut else x))


class ResNet:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.stem, self.blocks = _folded(checkpoint, "conv1", "bn1", 2), []
        for stage in range(1, 5):
            for index in itertools.count():
                if f"layer{stage}.{index}.conv1.weight" not in checkpoint.left:
                    break
                self.blocks.append(Block(checkpoint, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1))
        self.classifier = nn.Linear(checkpoint.tensor("fc.weight"), checkpoint.tensor("fc.bias"))
        checkpoint.finish("num_batches_tracked")

    def __call__(self, images: Tensor) -> Tensor:
        """The logits of (batch, 3, height, width) images."""
        x = nn.max_pool2d(nn.relu(self.stem(images)), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return self.classifier(xnpy.mean(x, axis=(2, 3)))


def read_image(path: Path, recipe: dict[str, Any]) -> npt.NDArray[np.float32]:
    """The image upright, on white, resized, cropped to its centre and normalised, as (3, size, size)."""
    from PIL import Image, ImageOps

    require(recipe, "interpolation", "bicubic", "bilinear")
    size = recipe.get("input_size", [3, 224, 224])[-1]
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode == "F" or (image.mode == "I" and file.format not in ("PNG", "PPM")):
                raise ValueError("its 32-bit pixels have no fixed white; save it with 8 or 16 bits")
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ExampleError(f"cannot read {path} as an image: {error}") from None
    width, height = (
        side * int(size / program.number(recipe, "crop_pct", 0.875)) // min(image.size) for side in image.size
    )
    left, top = round((width - size) / 2), round((height - size) / 2)
    image = image.resize((width, height), Image.Resampling[recipe.get("interpolation", "bicubic").upper()])
    pixels = np.asarray(image.crop((left, top, left + size, top + size))) / 255
    normalised = (pixels - recipe.get("mean", (0.485, 0.456, 0.406))) / recipe.get("std", (0.229, 0.224, 0.225))
    return np.asarray(normalised.transpose(2, 0, 1), np.float32)


def class_names(settings: dict[str, Any], classes: int) -> list[str]:
    if len(settings.get("label_names", ())) == classes:
        return list(settings["label_names"])
    names = {}
    if classes == 1000:
        # Without the hub, the numbers will do.
        with contextlib.suppress(ExampleError):
            names = program.read_json(program.locate(IMAGENET_NAMES, ("config.json",)) / "config.json")["id2label"]
    return [names.get(str(index), f"class {index}") for index in range(classes)]


def main(options: argparse.Namespace) -> None:
    device, dtype, folder = xnpy.backend(options.backend), xnpy.DType[options.dtype], program.locate(options.model)
    settings = program.read_json(folder / "config.json")
    require(
        {"architecture": settings.get("architecture")},
        "architecture",
        *(f"resnet{depth}" for depth in (18, 26, 34, 50, 101, 152)),
    )
    require(settings, "global_pool", "avg")
    require(settings, "model_args", {})
    image = xnpy.asarray(read_image(options.file, settings.get("pretrained_cfg", {})), dtype=dtype, device=device)
    logits = ResNet(Checkpoint(xnpy.load(folder, device=device), dtype))(image[None])[0]
    probabilities, indices = xnpy.top_k(nn.softmax(xnpy.astype(logits, xnpy.float32)), min(options.top, logits.size))
    names = class_names(settings, logits.size)
    best = [
        {"index": i, "label": names[i], "probability": p}
        for i, p in zip(indices.tolist(), probabilities.tolist(), strict=True)
    ]
    lines = (f"{each['probability']:6.1%}  {each['label']}" for each in best)
    print(json.dumps({"classes": best, "logits": logits.tolist()}) if options.json else "\n".join(lines))


def arguments() -> argparse.ArgumentParser:
    parser = program.parser_for(__doc__, "timm/resnet18.a1_in1k")
    parser.add_argument("file", type=Path, help="an image in any format that Pillow reads")
    parser.add_argument("--top", type=in_range(int, 1), default=5, help="how many classes to print (default: 5)")
    return parser


if __name__ == "__main__":
    program.run(main, arguments())
