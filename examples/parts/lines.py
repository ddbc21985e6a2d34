"""Reading a file that has one text on each line."""

import codecs
from pathlib import Path

from parts.program import ExampleError, on_failure

_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32", codecs.BOM_UTF32_BE: "UTF-32", codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}  # fmt: skip


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers from 1. Lines end in LF, CRLF or CR."""
    with on_failure(f"cannot read {path}"):
        data = path.read_bytes()
    for mark, encoding in _WIDE_MARKS.items():
        if data.startswith(mark):
            raise ExampleError(f"{path} is in {encoding}; save it as UTF-8")
    if b"\0" in data:
        raise ExampleError(f"{path} holds zero bytes, so it is in UTF-16 or is not text; save it as UTF-8")
    lines = {}
    for number, line in enumerate(data.splitlines(), 1):
        try:
            # Files that were joined have a byte order mark at the start of each.
            text = line.removeprefix(codecs.BOM_UTF8).decode()
        except UnicodeDecodeError as error:
            byte = f"0x{error.object[error.start]:02x}"
            raise ExampleError(f"line {number} of {path} is not UTF-8 at the byte {byte}; save it as UTF-8") from None
        if text.strip():
            lines[number] = text
    if not lines:
        raise ExampleError(f"{path} holds no text")
    return lines
