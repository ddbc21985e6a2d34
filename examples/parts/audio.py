"""From a sound file to Whisper's input."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

import xnpy
from parts.program import ExampleError
from xnpy import Backend, Tensor, nn

Samples = npt.NDArray[np.float32]

RATE, FRAME, HOP = 16_000, 400, 160


def read(path: Path) -> Samples:
    """The file's sound, mixed to one channel and resampled to 16 kHz."""
    import soundfile
    import soxr

    try:
        with path.open("rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise ExampleError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise ExampleError(f"cannot read {path} as sound: {error.error_string}") from None
    except TypeError:
        raise ExampleError(f"cannot read {path} as sound: a raw file does not give its sample rate") from None
    if not channels.size:
        raise ExampleError(f"{path} holds no sound")
    if not np.isfinite(channels).all():
        raise ExampleError(f"{path} holds samples that are not finite")
    mono = channels.mean(axis=1)
    return np.asarray(mono if rate == RATE else soxr.resample(mono, rate, RATE), np.float32)


def windows(samples: Samples, length: int) -> Iterator[Samples]:
    """Pieces of at most `length` samples, each cut at the quietest moment of its last sixth, to spare the words."""
    while len(samples) > length:
        pause = RATE // 5
        start = length - max(length // 6 // pause, 1) * pause
        quietest = int(np.square(samples[start:length]).reshape(-1, pause).sum(axis=1).argmin())
        cut = start + quietest * pause + pause // 2
        yield samples[:cut]
        samples = samples[cut:]
    if len(samples):
        yield samples


def _mel_filters(bands: int) -> npt.NDArray[np.float64]:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz and logarithmic above."""
    per_mel = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / per_mel, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * per_mel))
    hertz = np.linspace(0, RATE / 2, FRAME // 2 + 1)
    return np.array([np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(bands)])


def log_mel(samples: Samples, frames: int, bands: int, device: Backend) -> Tensor:
    """The (bands, frames) spectrogram. The Fourier transform is a product with a strided view of the frames."""
    angles = 2 * np.pi * np.outer(np.arange(FRAME // 2 + 1), np.arange(FRAME)) / FRAME
    hann = np.hanning(FRAME + 1)[:-1]
    basis = xnpy.asarray(np.stack([np.cos(angles), np.sin(angles)]) * hann, dtype=xnpy.float32, device=device)
    sound = nn.pad(xnpy.asarray(samples, device=device), (0, frames * HOP - len(samples)))
    framed = xnpy.as_strided(nn.pad(sound, (FRAME // 2, FRAME // 2), mode="reflect"), (FRAME, frames), (1, HOP))
    power = xnpy.sum(xnpy.square(basis @ framed), axis=0)
    mel = xnpy.asarray(_mel_filters(bands), dtype=xnpy.float32, device=device) @ power
    bels = xnpy.log(xnpy.maximum(mel, 1e-10)) / np.log(10)
    return (xnpy.maximum(bels, xnpy.max(bels) - 8) + 4) / 4
