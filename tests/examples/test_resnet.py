import json
import re

import numpy as np
import pytest
import resnet
from PIL import Image
from safetensors.numpy import save_file
from support import ROOT, output_of, python, randomise, relative_error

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


PLAIN = {"mean": 0, "std": 1, "input_size": [3, 32, 32]}


@pytest.mark.parametrize(
    ("width", "height", "levels"), [(420, 300, 0), (33, 97, 0), (20, 20, 0), (900, 130, 0), (3001, 50, 1), (3, 700, 1)]
)
def test_the_result_is_the_centre_of_the_whole_scaled_image(tmp_path, width, height, levels):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    image.save(tmp_path / "image.bmp")
    scaled = image.resize([side * 36 // min(image.size) for side in image.size], Image.Resampling.BICUBIC)
    left, top = (round((side - 32) / 2) for side in scaled.size)
    wanted = np.asarray(scaled)[top : top + 32, left : left + 32].transpose(2, 0, 1)
    assert np.abs(np.round(255 * resnet.read_image(tmp_path / "image.bmp", PLAIN)) - wanted).max() <= levels


def test_thin_images_need_little_memory(tmp_path):
    for name, size in (("wide.png", (300_000, 1)), ("tall.png", (2, 300_000))):
        Image.new("RGB", size, "white").save(tmp_path / name)
    code = f"""
        import os, pathlib, resource, sys
        sys.path.insert(0, {str(ROOT / "examples")!r})
        import PIL.Image, resnet
        limit = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + 2**27
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for path in pathlib.Path({str(tmp_path)!r}).iterdir():
            print(resnet.read_image(path, dict(mean=0, std=1)).min())
    """
    assert output_of(code).split() == ["1.0", "1.0"]


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "wanted"),
    [
        ("print.tiff", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255)),
        ("palette.gif", "P", (10, 200, 30), {}, (10, 200, 30)),
        ("clear.gif", "P", (10, 200, 30), {"transparency": 0}, (255, 255, 255)),
        ("faint.png", "LA", (0, 51), {}, (204, 204, 204)),
        ("clear.png", "I;16", 300, {"transparency": 300}, (255, 255, 255)),
        ("deep.tiff", "I;16B", 257 * 90, {}, (90, 90, 90)),
        ("fax.tiff", "1", 1, {}, (255, 255, 255)),
    ],
)
def test_colours_are_those_that_a_viewer_shows(tmp_path, name, mode, colour, options, wanted):
    Image.new(mode, (40, 40), colour).save(tmp_path / name, **options)
    assert tuple(np.round(255 * resnet.read_image(tmp_path / name, PLAIN)[:, 9, 9])) == wanted


@pytest.mark.filterwarnings("error")
def test_a_large_photo_is_read_and_a_bomb_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for side in (40, 50):
        Image.new("RGB", (side, side), "white").save(tmp_path / f"{side}.png")
    assert resnet.read_image(tmp_path / "40.png", PLAIN).min() == 1
    with pytest.raises(resnet.ExampleError, match="exceeds limit"):
        resnet.read_image(tmp_path / "50.png", PLAIN)


@pytest.mark.parametrize("key", ["input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std"])
def test_a_wrong_recipe_is_named(tmp_path, key):
    for value in ("squash", [3, 224], [3, 224, "a"], {}, float("nan"), 10**400, [[1, 2, 3]]):
        with pytest.raises(resnet.ExampleError, match=key):
            resnet.read_image(tmp_path / "unread.png", {key: value})


@pytest.fixture
def classify(tmp_path):
    """Runs the program on a ResNet of a stem and two classes, with the given settings."""

    def run(*flags, gain=1.0, **settings):
        shapes = {"conv1.weight": (2, 3, 7, 7), "fc.weight": (2, 2), "fc.bias": (2,)}
        shapes |= {f"bn1.{part}": (2,) for part in ("weight", "bias", "running_mean", "running_var")}
        weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        save_file(weights | {"fc.weight": weights["fc.weight"] * gain}, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"} | PLAIN | settings))
        Image.new("RGB", (40, 40), "white").save(tmp_path / "image.png")
        arguments = "--backend", "numpy", "--model", tmp_path, *flags, tmp_path / "image.png"
        resnet.main(resnet.arguments().parse_args(map(str, arguments)))

    return run


def test_labels_send_no_escape_codes(classify, capsys):
    classify("--top", 1, label_names=["\x1b[2Jcat", "dog"])
    assert capsys.readouterr().out == " 50.0%  \\x1b[2Jcat\n"


def test_overflowing_logits_are_an_error(classify):
    with pytest.raises(resnet.ExampleError, match="try --dtype float32"):
        classify("--dtype", "float16", gain=1000.0)


@pytest.mark.parametrize(
    "settings", [{"label_names": 2}, {"label_names": [1, 2]}, {"label_names": ["a"]}, {"pretrained_cfg": []}]
)
def test_a_wrong_setting_is_named(classify, settings):
    with pytest.raises(resnet.ExampleError, match=next(iter(settings))):
        classify(**settings)
