"""Sound files as people have them: joined, tagged, streamed and damaged."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest

from parts import audio

av, soundfile, soxr = map(pytest.importorskip, ("av", "soundfile", "soxr"))


def tone(seconds, rate, hertz=440):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def encoded(kind, samples, rate):
    """`kind` is a format and a subtype of soundfile's, or in lower case a container and a codec of FFmpeg's."""
    file, (container, codec) = io.BytesIO(), kind.split()
    if container.isupper():
        soundfile.write(file, samples, rate, codec, format=container)
        return file.getvalue()
    with av.open(file, "w", container, options={"write_xing": "0"} if container == "mp3" else {}) as output:
        channels = np.ascontiguousarray(np.atleast_2d(samples.T), np.float32)
        layout = "mono" if len(channels) == 1 else "stereo"
        track, frame = (
            output.add_stream(codec, rate, layout=layout),
            av.AudioFrame.from_ndarray(channels, "fltp", layout),
        )
        frame.rate = rate
        if container == "mp3":
            track.codec_context.qscale = True
        output.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


def noisy(kind):
    return encoded(kind, np.random.default_rng(0).normal(0, 0.1, 5 * 48_000), 48_000)


MP3, BARE_MP3, WAV = "MP3 MPEG_LAYER_III", "mp3 libmp3lame", "WAV PCM_16"
OTHERS = ["FLAC PCM_16", "OGG VORBIS", "OGG OPUS", "ipod aac", "webm libopus"]


@pytest.fixture
def read(tmp_path):
    def from_bytes(data):
        (tmp_path / "sound").write_bytes(data)
        return audio.read(tmp_path / "sound")

    return from_bytes


def pitch(samples, second):
    """In hertz, around the given second."""
    middle = int(second * audio.RATE)
    return 2 * int(np.abs(np.fft.rfft(samples[middle - 4000 : middle + 4000])).argmax())


@pytest.mark.parametrize("kind", [MP3, BARE_MP3, WAV, "AIFF PCM_16", "adts aac", *OTHERS])
def test_joined_files_are_read_to_the_end(read, kind):
    stereo = np.stack([tone(2, 48_000, 600)] * 2, axis=1)
    parts = (tone(2, 24_000, 400), 24_000), (stereo, 48_000), (tone(2, 16_000, 800), 16_000)
    sound = read(b"".join(encoded(kind, *part) for part in parts))
    # Encoders pad, and FFmpeg ends a Vorbis file of a single page half a block early.
    assert 6 - 0.03 * (kind == "OGG VORBIS") <= len(sound) / audio.RATE < 6.25
    assert [pitch(sound, second) for second in (1, 3, 5.5)] == [400, 600, 800]


@pytest.mark.parametrize("kind", [MP3, BARE_MP3])
def test_a_variable_rate_mp3_that_starts_dense_is_read_to_the_end(read, kind):
    noise = np.random.default_rng(0).normal(0, 0.2, 44_100)
    sound = read(encoded(kind, np.concatenate([noise, tone(7, 44_100)]), 44_100))
    assert 8 <= len(sound) / audio.RATE < 8.1 and pitch(sound, 7.7) == 440


@pytest.mark.parametrize("seconds", [0.5, 4])
def test_an_mp3_is_read_past_the_length_that_it_states(read, seconds):
    first = encoded(MP3, np.concatenate([np.zeros(44_100), np.random.default_rng(0).normal(0, 0.2, 400_000)]), 44_100)
    sound = read(first + encoded(BARE_MP3, tone(seconds, 44_100), 44_100))
    assert 0 <= (len(sound) - len(read(first))) / audio.RATE - seconds < 0.1


def test_padding_after_an_mp3_is_no_damage(read):
    assert len(read(encoded(MP3, tone(1, 22_050), 22_050) + bytes(4000))) / audio.RATE == pytest.approx(1, abs=0.06)


def test_tags_and_pictures_between_mp3_files_add_nothing(read):
    one = noisy(MP3)
    # No picture looks more like sound than sound does.
    picture = b"\0image/jpeg\0\3\0" + np.random.default_rng(0).bytes(50_000) + one
    frame = b"APIC" + struct.pack(">IH", len(picture), 0) + picture
    id3v2 = b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame
    item = struct.pack("<II", len(picture), 2) + b"Cover\0" + picture
    header, footer = (b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, top << 28) for top in (10, 8))
    id3v1 = b"TAGcaf\xe9".ljust(128, b"\0")
    sound = read((id3v2 + bytes(300) + one + header + item + footer + id3v1) * 3)
    np.testing.assert_allclose(sound, read(one * 3), atol=1e-6)
    assert len(sound) == 15 * audio.RATE


@pytest.mark.parametrize("size", [0, 1000, 0x7FFFF000, 0xFFFFFFFF])
def test_a_streamed_wav_is_read_whatever_length_it_gives(read, size):
    wav = encoded(WAV, tone(1, 16_000), 16_000)
    np.testing.assert_array_equal(read(wav[:40] + struct.pack("<I", size) + wav[44:]), read(wav))


@pytest.mark.parametrize("trailer", [b"LIST\x10\0\0\0INFOINAM\4\0\0\0caf\xe9", b"TAG".ljust(128, b"x")])
def test_what_follows_a_wavs_samples_is_not_sound(read, trailer):
    wav = encoded(WAV, tone(1, 16_000), 16_000)
    np.testing.assert_array_equal(read(wav + trailer), read(wav))


@pytest.mark.parametrize(
    "kind",
    [
        "WAV ULAW",
        "WAV DOUBLE",
        "RF64 PCM_24",
        "W64 PCM_32",
        "AIFF FLOAT",
        "AU PCM_S8",
        "CAF ALAC_16",
        "FLAC PCM_24",
        "OGG VORBIS",
    ],
)
def test_samples_are_those_that_libsndfile_reads(read, kind):
    data = encoded(kind, np.outer(tone(3, 22_050), np.linspace(1, 0.2, 8)), 22_050)
    wanted = soxr.resample(soundfile.read(io.BytesIO(data), dtype="float32")[0].mean(axis=1), 22_050, audio.RATE)
    np.testing.assert_allclose(read(data), wanted, atol=1e-5)


def test_channels_of_opposite_sign_do_not_cancel(read):
    sound = read(encoded("WAV FLOAT", np.outer(tone(1, 16_000), [1, -0.99]), 16_000))
    np.testing.assert_allclose(sound, tone(1, 16_000), atol=1e-6)


@pytest.mark.parametrize("kind", [MP3, WAV, "AIFF PCM_16", *OTHERS])
def test_a_file_that_is_cut_off_is_refused(read, kind):
    data = noisy(kind)
    with pytest.raises(audio.ExampleError, match=r"cut off|damaged"):
        read(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("kind", [MP3, BARE_MP3, "adts aac", *OTHERS])
def test_a_file_with_a_damaged_middle_is_refused(read, kind):
    data = bytearray(noisy(kind))
    data[len(data) // 2 : len(data) // 2 + len(data) // 8] = b"\x55" * (len(data) // 8)
    with pytest.raises(audio.ExampleError, match="damaged"):
        read(data)


@pytest.mark.parametrize(
    ("kind", "value", "message"), [("WAV FLOAT", np.nan, "not finite"), ("WAV G721_32", 0, "cannot decode G.721")]
)
def test_samples_that_would_be_nonsense_are_refused(read, kind, value, message):
    with pytest.raises(audio.ExampleError, match=message):
        read(encoded(kind, np.full(800, value, np.float32), 8000))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(read, tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encoded(MP3, tone(1, 16_000), 16_000))
    with pytest.raises(audio.ExampleError, match="as sound"):
        read(playlist.encode())


def test_a_name_like_a_url_is_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path("concat:a|b.wav")).write_bytes(encoded(WAV, tone(1, 16_000), 16_000))
    assert len(audio.read(path)) == audio.RATE


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"), [(8000, 1, "PCM_U8"), (44_100, 2, "PCM_24"), (96_000, 6, "FLOAT")]
)
def test_any_rate_channel_count_and_encoding(tmp_path, rate, channels, subtype):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    # All of the sound is in the last channel, as a reader of the first alone would miss.
    soundfile.write(tmp_path / "tone.wav", np.outer(tone, np.eye(channels)[-1]) * 0.9, rate, subtype)
    wanted = 0.9 / channels * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
    np.testing.assert_allclose(audio.read(tmp_path / "tone.wav")[200:-200], wanted[200:-200], atol=0.02)


@pytest.mark.parametrize(("name", "message"), [("empty.wav", "holds no sound"), ("bare.raw", "sample rate")])
def test_a_file_without_samples_or_a_header_is_refused(tmp_path, name, message):
    soundfile.write(tmp_path / name, np.zeros(0), 8000, "PCM_16")
    with pytest.raises(audio.ExampleError, match=message):
        audio.read(tmp_path / name)
