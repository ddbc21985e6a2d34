"""From an image file to a ResNet's input, as timm prepares it."""

import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from parts.program import ExampleError, on_failure
from parts.settings import list_of, number, require

if TYPE_CHECKING:
    from PIL.Image import Image


def _decode(path: Path) -> "Image":
    """The image upright, on white, in 8-bit RGB."""
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        image: Image.Image = file
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F" or (image.mode == "I" and file.format not in ("PNG", "PPM")):
            raise ValueError("its 32-bit pixels have no fixed white; save it with 8 or 16 bits")
        if image.mode.startswith("I"):
            grey = np.asarray(image)
            image = Image.fromarray(
                np.where(grey == image.info.get("transparency", -1), 255, grey // 257).astype(np.uint8)
            )
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _plain(*points: npt.NDArray[Any]) -> tuple[Any, ...]:
    """The points' coordinates as Python numbers, since Pillow may refuse NumPy's."""
    return tuple(np.concatenate(points).tolist())


def _centre(image: "Image", short_side: int, size: int, interpolation: str) -> "Image":
    """The middle square of `size` pixels, after the image is scaled to have `short_side`.

    Of a thin image only the middle is scaled, since all of it could take gigabytes.
    """
    from PIL.Image import Resampling

    scaled = np.array([side * short_side // min(image.size) for side in image.size])
    corner, margin = np.round((scaled - size) / 2).astype(int), 4 * short_side
    start, stop = np.maximum(corner - margin, 0), np.minimum(corner + size + margin, scaled)
    low, high = start / scaled * image.size, stop / scaled * image.size
    # Pillow holds a box in float32, so it gets one that is measured from a nearby pixel.
    origin = np.floor(low)
    middle = image.crop(_plain(origin, np.ceil(high)))
    middle = middle.resize(_plain(stop - start), Resampling[interpolation.upper()], _plain(low - origin, high - origin))
    return middle.crop(_plain(corner - start, corner - start + size))


def _per_channel(recipe: dict[str, Any], key: str, default: list[float]) -> npt.NDArray[np.float64]:
    value = recipe.get(key, default)
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3) or not all(type(each) in (int, float) and abs(each) < 2**63 for each in values):
        raise ExampleError(f"the model's {key} must be a number for each of 3 channels, got {value!r}")
    return np.array(values, np.float64)


def read_image(path: Path, recipe: dict[str, Any]) -> npt.NDArray[np.float32]:
    """The image upright, on white, resized, cropped to its centre and normalised, as (3, size, size)."""
    require(recipe, "interpolation", "bicubic", "bilinear")
    require(recipe, "crop_mode", "center", None)
    shape, share = (list_of(recipe, "input_size", int) or [3, 224, 224], number(recipe, "crop_pct", 0.875))
    size = shape[-1]
    if shape != [3, size, size] or not 1 <= size <= 4096:
        raise ExampleError(f"the model's input_size must be [3, n, n] with n up to 4096, got {shape}")
    if not 0.25 <= share <= min(2, size):
        raise ExampleError(f"the model's crop_pct must be the share of the image to keep, such as 0.875, got {share}")
    mean, std = _per_channel(recipe, "mean", [0.485, 0.456, 0.406]), _per_channel(recipe, "std", [0.229, 0.224, 0.225])
    if (std <= 0).any():
        raise ExampleError(f"the model's std must be positive, got {recipe['std']!r}")
    # Pillow warns of photos from 89 megapixels on, which phones take. It still refuses twice that.
    with on_failure(f"cannot read {path} as an image"), warnings.catch_warnings(action="ignore"):
        image = _centre(_decode(path), math.floor(size / share), size, recipe.get("interpolation", "bicubic"))
    return np.asarray(((np.asarray(image) / 255 - mean) / std).transpose(2, 0, 1), np.float32)
