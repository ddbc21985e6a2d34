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


def _mixed(channels: Samples) -> Samples:
    """The mean of (samples, channels), or the loudest channel where they cancel, as when one is wired in reverse."""
    mean, energies = channels.mean(axis=1), np.einsum("sc,sc->c", channels, channels)
    cancels = mean @ mean < 0.01 * energies.max() / len(energies) ** 2
    return np.asarray(channels[:, energies.argmax()] if cancels else mean)


def read(path: Path) -> Samples:
    """The file's sound, mixed to one channel and resampled to 16 kHz."""
    from parts import decoding

    if path.suffix.lower() in (".raw", ".pcm"):
        raise ExampleError(f"cannot read {path} as sound: a raw file does not give its sample rate")
    try:
        stretches = [_mixed(channels) for channels in decoding.stretches(path.read_bytes(), RATE)]
    except OSError as error:
        raise ExampleError(f"cannot read {path}: {error.strerror}") from None
    except decoding.SoundError as error:
        raise ExampleError(f"cannot read {path} as sound: {error}") from None
    if not any(map(len, stretches)):
        raise ExampleError(f"{path} holds no sound")
    return np.concatenate(stretches)


def is_steady(samples: Samples) -> bool:
    """Whether the loudness from 100 Hz to 4 kHz stays within 3 dB, as that of hiss and hum does, and not of speech."""
    tenth = RATE // 10
    if len(samples) < 6 * tenth:
        return False  # One syllable can be steady for this long.
    tenths = samples[: len(samples) // tenth * tenth].reshape(-1, tenth).astype(np.float64)
    power = np.abs(np.fft.rfft((tenths - tenths.mean()) * np.hanning(tenth))) ** 2
    # What lies 60 dB below the peak may have leaked from it.
    power = power[:, 10:400] + 1e-6 * power.max() + 1e-30
    # Each frequency counts alike, so that a loud hum does not hide a faint voice.
    loudness = (power / power.mean(axis=0)).mean(axis=1)
    return bool(loudness.max() <= 2 * loudness.min())


def windows(samples: Samples, length: int) -> Iterator[Samples]:
    """Pieces of at most `length` samples, each cut at the quietest moment of its last sixth, to spare the words."""
    while len(samples) > length:
        pause = min(RATE // 5, length // 6)
        start = length - length // 6 // pause * pause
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
    bels = xnpy.log10(xnpy.maximum(mel, 1e-10))
    return (xnpy.maximum(bels, xnpy.max(bels) - 8) + 4) / 4
