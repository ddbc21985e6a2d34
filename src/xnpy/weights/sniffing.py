"""What kind of file this is, by its first bytes: names mislead."""

import codecs
from typing import Literal

from xnpy.core.errors import FileFormatError
from xnpy.weights.source import Source


def sniff(source: Source) -> Literal["safetensors", "gguf", "index"]:
    """The format, or an error that says what the file is instead."""
    start = source.read(0, min(256, source.size))
    text = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith(b"GGUF"):
        return "gguf"
    # The header's length is a 64-bit number far below 2**32.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if (text.startswith(b"{") and b"\0" not in text) or start.startswith("{".encode("utf-16")):
        return "index"
    if text.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the weights: run `git lfs pull`"
    elif start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        cause = "is a pickle checkpoint, which xnpy never opens because it can run code: convert it to safetensors"
    elif text.startswith(b"<"):
        cause = "is a web page, not the weights: download it again"
    elif len(start) < 9:
        cause = f"is cut off: it has {len(start)} bytes"
    elif start[8:10] == b'{"':
        cause = "is damaged: its safetensors header claims a length of 4 GiB or more"
    else:
        cause = "is neither safetensors nor GGUF"
    raise FileFormatError(f"{source} {cause}")
