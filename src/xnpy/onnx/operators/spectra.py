"""Spectra of speech."""

import math
from typing import Any

import numpy as np

import xnpy
from xnpy import Tensor
from xnpy.onnx.operators.pools import windows
from xnpy.onnx.table import operator
from xnpy.onnx.values import on_device, widened


@operator("STFT")
def short_time_spectra(
    signal: Tensor[Any], step: int, window: Tensor[Any] | None = None, length: int | None = None, *, onesided: int = 1
) -> Tensor[Any]:
    """A product with the transform's matrix, which suits frames of up to a few thousand samples."""
    samples, device = widened(signal if signal.ndim == 3 else signal[..., None]), signal.device
    length = length or (samples.shape[1] if window is None else window.size)
    frames = windows(samples, 1, (samples.shape[1] - length) // step + 1, length, step)
    frames = frames if window is None else frames * widened(window)
    angles = np.arange(length) * (-2 * math.pi / length)
    circle = on_device(np.stack([np.cos(angles), np.sin(angles)], axis=1), device, samples.dtype)
    times = xnpy.arange(length, device=device)
    turns = times[:, None] * times[: length // 2 + 1 if onesided else length] % length
    sums = (frames @ xnpy.take(circle, turns, axis=0).reshape((length, -1))).reshape((*frames.shape[:3], -1, 2))
    spectra = sums[:, :, 0]
    if samples.shape[2] == 2:
        spectra = spectra + xnpy.stack([-sums[:, :, 1, :, 1], sums[:, :, 1, :, 0]], axis=-1)
    return xnpy.astype(spectra, signal.dtype, copy=False)
