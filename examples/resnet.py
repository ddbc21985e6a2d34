"""Classify an image with one of timm's plain ResNets.

python examples/resnet.py photo.jpg
"""

import argparse
import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

import xnpy
from parts import program
from parts.checkpoint import Checkpoint
from parts.picture import read_image
from parts.program import ExampleError, in_range
from parts.scores import on_host
from parts.settings import list_of, read_json, require, require_value, typed
from xnpy import Tensor, nn

IMAGENET_NAMES = "microsoft/resnet-50"
"""timm's models do not carry the names of ImageNet's classes, and this model's configuration does."""


class ConvNorm:
    def __init__(self, checkpoint: Checkpoint, convolution: str, norm: str, stride: int) -> None:
        weight = checkpoint.tensor(f"{convolution}.weight")
        self.convolution = nn.Conv2d(weight, stride=stride, padding=weight.shape[-1] // 2)
        self.norm = [
            checkpoint.tensor(f"{norm}.{part}", len(weight), dtype=weight.dtype.compute)
            for part in ("running_mean", "running_var", "weight", "bias")
        ]

    def __call__(self, x: Tensor) -> Tensor:
        return nn.batch_norm(self.convolution(x), *self.norm)


class Block:
    def __init__(self, checkpoint: Checkpoint, name: str, stride: int) -> None:
        # A basic block has two convolutions and a bottleneck three. In both, the first 3x3 one takes the stride.
        strides = (1, stride, 1) if f"{name}.conv3.weight" in checkpoint.left else (stride, 1)
        self.path = [
            ConvNorm(checkpoint, f"{name}.conv{i}", f"{name}.bn{i}", each) for i, each in enumerate(strides, 1)
        ]
        projects = f"{name}.downsample.0.weight" in checkpoint.left
        self.shortcut = (
            ConvNorm(checkpoint, f"{name}.downsample.0", f"{name}.downsample.1", stride) if projects else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for convolution in self.path[:-1]:
            y = nn.relu(convolution(y))
        return nn.relu(self.path[-1](y) + (self.shortcut(x) if self.shortcut else x))


class ResNet:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.stem, self.blocks = ConvNorm(checkpoint, "conv1", "bn1", 2), []
        for stage in range(1, 5):
            for index in itertools.count():
                if f"layer{stage}.{index}.conv1.weight" not in checkpoint.left:
                    break
                self.blocks.append(Block(checkpoint, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1))
        self.classifier = nn.Linear(checkpoint.tensor("fc.weight"), checkpoint.tensor("fc.bias"))
        checkpoint.finish("num_batches_tracked")

    @xnpy.compile
    def __call__(self, images: Tensor) -> Tensor:
        """The logits of (batch, 3, height, width) images."""
        x = nn.max_pool2d(nn.relu(self.stem(images)), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return self.classifier(xnpy.mean(x, axis=(2, 3)))


def class_names(settings: dict[str, Any], classes: int) -> list[str]:
    if own := list_of(settings, "label_names", str):
        if len(own) != classes:
            raise ExampleError(f"the model has {len(own)} label_names for {classes} classes")
        return own
    names: dict[str, str] = {}
    if classes == 1000:
        # Without the hub, the numbers will do.
        with contextlib.suppress(ExampleError):
            imagenet = read_json(program.locate(IMAGENET_NAMES, ("config.json",)) / "config.json")
            names = typed(imagenet, "id2label", dict, {})
    return [names.get(str(index), f"class {index}") for index in range(classes)]


def main(options: argparse.Namespace) -> None:
    device, dtype, folder = xnpy.backend(options.backend), xnpy.DType[options.dtype], program.locate(options.model)
    settings = read_json(folder / "config.json")
    require_value(
        "architecture", settings.get("architecture"), *(f"resnet{depth}" for depth in (18, 26, 34, 50, 101, 152))
    )
    require(settings, "global_pool", "avg")
    require(settings, "model_args", {})
    # Older versions of timm wrote the recipe at the top level.
    recipe = typed(settings, "pretrained_cfg", dict, settings)
    image = xnpy.asarray(read_image(options.file, recipe), dtype=dtype, device=device)
    logits = ResNet(Checkpoint(xnpy.load(folder, device=device), dtype))(image[None])[0]
    scores = on_host(logits)
    probabilities, indices = xnpy.top_k(nn.softmax(xnpy.astype(logits, xnpy.float32)), min(options.top, logits.size))
    names = class_names(settings, logits.size)
    best = [
        {"index": i, "label": names[i], "probability": p}
        for i, p in zip(indices.tolist(), probabilities.tolist(), strict=True)
    ]
    lines = (f"{each['probability']:6.1%}  {program.printable(each['label'])}" for each in best)
    print(json.dumps({"classes": best, "logits": scores.tolist()}) if options.json else "\n".join(lines))


def arguments() -> argparse.ArgumentParser:
    parser = program.parser_for(__doc__, "timm/resnet18.a1_in1k")
    parser.add_argument("file", type=Path, help="an image in any format that Pillow reads")
    parser.add_argument("--top", type=in_range(int, 1), default=5, help="how many classes to print (default: 5)")
    return parser


if __name__ == "__main__":
    program.run(main, arguments())
