"""The two ways in which a vocabulary writes bytes, which need not be whole characters."""

import re

# A byte-level vocabulary writes the visible bytes of Latin-1 as themselves, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): byte for i, byte in enumerate(_INVISIBLE)}


def byte_level(token: str) -> bytes | None:
    """The bytes of a token such as "Ġcaf", or None if it is not written in that alphabet."""
    return bytes(_BYTE_OF[letter] for letter in token) if set(token) <= _BYTE_OF.keys() else None


def byte_fallback(token: str) -> bytes | None:
    """The byte of a token such as "<0xE6>", or None if it has another form."""
    return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token) else None
