"""Decoding a sound file to its end with FFmpeg, through PyAV. Sound that is missing is an error."""

import io
import itertools
from collections.abc import Iterator

import av
import numpy as np
import numpy.typing as npt
import soxr
from av.container import InputContainer

from parts import containers

_GLITCH = 0.1
"""The seconds that may fail to decode. Where MP3 files were cut and joined, a frame or two is broken."""
_TRAILER = 2**14
"""The bytes of padding or lyrics that may follow the last frame."""
_MISREAD_WAV_ENCODINGS = {b"\x38\x00": "NMS ADPCM", b"\x40\x00": "G.721"}


class SoundError(Exception):
    """Why a file gives no sound, or only some of it."""


def _open(data: bytes, container: str | None = None) -> InputContainer:
    # With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
    options = {"protocol_whitelist": "none"}
    if container == "wav" and containers.outruns_its_header(data):
        options["ignore_length"] = "1"
    return av.open(io.BytesIO(data), "r", container, container_options=options, metadata_errors="replace")


def _track(file: InputContainer) -> av.AudioStream:
    track = file.streams.best("audio")
    if not isinstance(track, av.AudioStream) or track.codec_context is None:
        raise SoundError("it has no sound track in a known encoding")
    return track


def _stated_seconds(file: InputContainer, track: av.AudioStream) -> float:
    if track.duration and track.time_base:
        return float(track.duration * track.time_base)
    # The file's own duration may be that of a longer video track.
    return (file.duration or 0) / av.time_base if len(file.streams) == 1 else 0


def _frames_of_one_file(data: bytes, container: str) -> Iterator[av.AudioFrame]:
    if containers.is_cut_off(data, container):
        raise SoundError("it is cut off")
    if container == "wav" and (encoding := _MISREAD_WAV_ENCODINGS.get(data[20:22])):
        raise SoundError(f"FFmpeg cannot decode {encoding}; convert it to PCM")
    seconds, good_bytes, bad_bytes, bad_bytes_within = 0.0, 0, 0, 0
    with _open(data, container) as file:
        track = _track(file)
        stated = _stated_seconds(file, track)
        if container == "caf" and track.codec_context.name == "alac":
            # Its last frame is short already, and FFmpeg would take the padding off a second time.
            track.codec_context.options = {"flags2": "+skip_manual"}
        for packet in file.demux(track):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                bad_bytes += packet.size
                continue
            good_bytes += packet.size
            for frame in frames:
                seconds, bad_bytes_within = seconds + frame.samples / frame.rate, bad_bytes
                yield frame
    if container == "aac":
        # FFmpeg skips what is not an AAC frame, and gives no packet for it.
        bad_bytes_within = len(data) - good_bytes
    undecoded = seconds * max(bad_bytes_within, bad_bytes - _TRAILER) / max(good_bytes, 1)
    if stated - seconds > containers.length_error(data, container):
        raise SoundError(f"it is cut off or damaged: of {stated:.2f} s, only {seconds:.2f} s are there")
    if undecoded > _GLITCH:
        raise SoundError(f"it is damaged: about {undecoded:.1f} s of it cannot be decoded")


def _frames(data: bytes) -> Iterator[av.AudioFrame]:
    with _open(data) as file:
        container = file.format.name.split(",")[0]
    if container in ("mp3", "aac"):
        data = containers.without_tags(data)
    with _open(data, container) as file:
        first_packet = next(file.demux(_track(file))).pos or len(data)
    for each in containers.joined_files(data, container, first_packet):
        yield from _frames_of_one_file(each, container)


def stretches(data: bytes, rate: int) -> Iterator[npt.NDArray[np.float32]]:
    """The main sound track at `rate`, as (samples, channels). Each change of format starts a new stretch."""
    try:
        for (own_rate, channels, *_), frames in itertools.groupby(
            _frames(data), lambda frame: (frame.rate, frame.layout.nb_channels, frame.layout.name, frame.format.name)
        ):
            to_float, resampler = av.AudioResampler("flt"), soxr.ResampleStream(own_rate, rate, channels)
            blocks = []
            for frame in itertools.chain.from_iterable(map(to_float.resample, frames)):
                block = frame.to_ndarray().reshape(-1, channels)
                if not np.isfinite(block).all():
                    raise SoundError("it holds samples that are not finite")
                blocks.append(resampler.resample_chunk(block))
            yield np.concatenate([*blocks, resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)])
    except av.FFmpegError as error:
        raise SoundError(f"it is damaged, or in no format that FFmpeg knows ({error.strerror})") from None
