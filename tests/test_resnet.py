import json
import re

import numpy as np
import pytest
import resnet
from PIL import Image
from support import ROOT, python, randomise, relative_error

import xnpy
from parts.checkpoint import Checkpoint

RESNET18 = "timm/resnet18.a1_in1k"


def timm_name(name):
    """The name that timm gives to a weight of transformers' ResNet."""
    for pattern, replacement in (
        (r"resnet\.embedder\.embedder\.convolution", "conv1"), (r"resnet\.embedder\.embedder\.normalization", "bn1"),
        (r"resnet\.encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}"),
        (r"layer\.(\d)\.convolution", lambda m: f"conv{int(m[1]) + 1}"),
        (r"layer\.(\d)\.normalization", lambda m: f"bn{int(m[1]) + 1}"),
        (r"shortcut\.convolution", "downsample.0"), (r"shortcut\.normalization", "downsample.1"),
        (r"classifier\.1", "fc"),
    ):  # fmt: skip
        name = re.sub(pattern, replacement, name)
    return name


def peer(transformers, layer_type, sizes):
    config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=sizes, layer_type=layer_type, num_labels=1000)
    return transformers.ResNetForImageClassification(config).eval()


def test_logits_match_pytorch_on_the_real_weights(torch, transformers, hub, tmp_path):
    from safetensors.torch import load_file

    theirs, weights = peer(transformers, "basic", [64, 128, 256, 512]), load_file(hub(RESNET18) / "model.safetensors")
    theirs.load_state_dict({name: weights[timm_name(name)] for name in theirs.state_dict()})
    y, x = np.indices((300, 420))
    Image.fromarray(np.uint8(np.stack([y % 256, (x // 30 + y // 30) % 2 * 255, x * y % 256], axis=-1))).save(
        tmp_path / "image.png"
    )
    ours = json.loads(python(ROOT / "examples/resnet.py", "--backend", "cpu", "--json", tmp_path / "image.png").stdout)
    recipe = json.loads((hub(RESNET18) / "config.json").read_text())["pretrained_cfg"]
    wanted = theirs(torch.from_numpy(resnet.read_image(tmp_path / "image.png", recipe))[None]).logits[0]
    assert relative_error(np.array(ours["logits"]), wanted) < 1e-5
    assert [each["index"] for each in ours["classes"]] == wanted.topk(5).indices.tolist()
    assert resnet.class_names({}, 1000)[1].startswith("goldfish")


@pytest.mark.parametrize(
    ("layer_type", "sizes"), [("basic", [64, 128, 256, 512]), ("bottleneck", [128, 128, 256, 256])]
)
def test_random_weights_match_pytorch(tuned, torch, transformers, layer_type, sizes):
    torch.manual_seed(0)
    theirs, images = randomise(torch, peer(transformers, layer_type, sizes)), torch.randn(2, 3, 224, 224)
    weights = {
        timm_name(name): xnpy.asarray(value.numpy(), device=tuned) for name, value in theirs.state_dict().items()
    }
    ours = resnet.ResNet(Checkpoint(weights, xnpy.float32))(xnpy.asarray(images.numpy(), device=tuned))
    assert relative_error(ours, theirs(images).logits) < 1e-5


def test_images_are_turned_upright_and_any_mode_is_read(tmp_path):
    grey, plain = (
        np.uint8(np.add.outer(np.arange(120), np.arange(90))),
        {"mean": 0, "std": 1, "input_size": [3, 32, 32]},
    )
    Image.fromarray(grey).convert("RGB").save(tmp_path / "rgb.png")
    wanted, exif = resnet.read_image(tmp_path / "rgb.png", plain), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "alpha.png")
    assert wanted.shape == (3, 32, 32) and wanted[0, 0, 0] < 0.3 < wanted[0, -1, -1]
    for name in ("turned.png", "deep.png", "alpha.png"):
        np.testing.assert_array_equal(resnet.read_image(tmp_path / name, plain), wanted)
    with pytest.raises(resnet.ExampleError, match="as an image"):
        resnet.read_image(ROOT / "README.md", plain)
    for kind in (np.float32, np.int32):
        Image.fromarray(grey.astype(kind)).save(tmp_path / "wide.tiff")
        with pytest.raises(resnet.ExampleError, match="no fixed white"):
            resnet.read_image(tmp_path / "wide.tiff", plain)
