"""What kind of file this is, by its first bytes: names mislead."""

from pathlib import Path
from typing import Literal

from xnpy.core.errors import FileFormatError


def sniff(path: Path) -> Literal["safetensors", "gguf", "index"]:
    """The format, or an error that says what the file is instead."""
    with path.open("rb") as file:
        start = file.read(256)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(b"GGUF"):
        return "gguf"
    # The header's length is a 64-bit number far below 2**32.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if text.startswith(b"{") and b"\0" not in text:
        return "index"
    if text.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the weights: run `git lfs pull`"
    elif start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        cause = "is a pickle checkpoint, which xnpy never opens because it can run code: convert it to safetensors"
    elif text.startswith(b"<"):
        cause = "is a web page, not the weights: download it again"
    elif len(start) < 9:
        cause = f"is cut off: it has {len(start)} bytes"
    else:
        cause = "is neither safetensors nor GGUF"
    raise FileFormatError(f"{path} {cause}")
