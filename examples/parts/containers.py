"""What FFmpeg does not report: where joined sound files meet, and whether a WAV or Ogg file is whole.

Containers go by FFmpeg's names.
"""

import itertools
import math
import re
from collections.abc import Iterator

_MP3_LENGTH_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}?\x00{7,32}(?:Xing|Info|VBRI)\x00", re.DOTALL)
_TAG = re.compile(rb"ID3[\x02-\x04]\x00[\x00\x10\x40\x80\xc0]([\x00-\x7f]{4})|APETAGEX.{4}(.{4}).{7}\xa0", re.DOTALL)
_FILE_STARTS = {
    "aiff": rb"FORM....AIF[FC]",
    "flac": rb"fLaC[\x00\x80]\x00\x00\x22",
    "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",
    "mov": rb"\x00\x00\x00.ftyp(?:M4A|iso|mp4)",
    "mp3": _MP3_LENGTH_FRAME.pattern,
    "ogg": rb"OggS\x00\x02.*?(?:OggS\x00[^\x02]|\Z)",  # the opening pages of all its tracks
    "wav": rb"RIFF....WAVE",
}
_UNKNOWN_LENGTH = 10**9
"""A program that writes WAV to a pipe cannot go back to fill in the length, and gives one above this."""


def without_tags(frames: bytes) -> bytes:
    """MP3 or AAC frames without the ID3v2 and APE tags among them, whose pictures can be mistaken for sound."""
    kept, position = [], 0
    while tag := _TAG.search(frames, position):
        kept.append(frames[position : tag.start()])
        if tag[1]:
            position = tag.end() + sum(seven_bits << 7 * i for i, seven_bits in enumerate(reversed(tag[1])))
        else:
            position = tag.start() + 32 + int.from_bytes(tag[2], "little")
    return b"".join([*kept, frames[position:]]).lstrip(b"\0")


def joined_files(data: bytes, container: str, first_packet: int) -> Iterator[bytes]:
    """Each of the files that were put end to end, of which most often there is one."""
    pattern = _FILE_STARTS.get(container)
    starts = [found.start() for found in re.compile(pattern, re.DOTALL).finditer(data, first_packet)] if pattern else []
    for start, end in itertools.pairwise([0, *starts, len(data)]):
        yield data[start:end]


def length_error(data: bytes, container: str) -> float:
    """The seconds by which a whole file may fall short of FFmpeg's duration, or infinity if that is a guess."""
    if container == "mp3" and (frame := _MP3_LENGTH_FRAME.match(data)):
        # FFmpeg stops believing this frame when the file has grown a sixteenth past the size in it.
        size = re.match(rb"\x00\x00[\x03\x07\x0b\x0f].{4}(.{4})", data[frame.end() : frame.end() + 11], re.DOTALL)
        return 0.1 if size and len(data) <= int.from_bytes(size[1]) * 17 / 16 else math.inf
    if container == "aiff" and b"GSM " not in data[:64]:
        return 0.001
    # Lossy encoders count their padding into the length.
    return {"flac": 0.001, "ogg": 0.1, "caf": 0.25, "matroska": 0.25, "mov": 0.25}.get(container, math.inf)


def _wav_data(wav: bytes) -> tuple[int, int]:
    """Where the samples start, and how many bytes the header gives them."""
    position = 12
    while wav.startswith(b"RIFF") and position < len(wav):
        size = int.from_bytes(wav[position + 4 : position + 8], "little")
        if wav.startswith(b"data", position):
            return position + 8, size
        position += 8 + size + size % 2
    return len(wav), 0


def outruns_its_header(wav: bytes) -> bool:
    """Whether samples, and not a chunk or tag, follow the stated end. A recorder that is killed leaves such a file."""
    end = sum(_wav_data(wav))
    following = re.match(rb"\x00?(?:ID3|TAG|APETAGEX|[ -~]{4}(....))", wav[end : end + 9], re.DOTALL)
    if following:
        return end + int.from_bytes(following[1] or b"", "little") > len(wav)
    return end + 8 < len(wav)


def is_cut_off(data: bytes, container: str) -> bool:
    """Whether a WAV or Ogg file lacks its end. FFmpeg hides that, as it fits their duration to the bytes it finds."""
    if container == "wav":
        # Compare the stated size with the whole file, as some programs count the header into it.
        return len(data) < _wav_data(data)[1] < _UNKNOWN_LENGTH
    if container == "ogg":
        page = data[data.rfind(b"OggS\x00") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return False
