"""Where random calls without a seed get theirs: from the system, so that no thread or fork repeats another."""

import os

from xnpy.core.storage import AnyBackend, Storage


def fresh_integer() -> int:
    """63 random bits, which serve as a seed or an offset."""
    return int.from_bytes(os.urandom(8)) >> 1


def write_fresh_offset(backend: AnyBackend, dst: Storage) -> None:
    """A capture freezes the seed, so each replay runs this first to move to another part of the seed's stream."""
    backend.fill(dst, value=fresh_integer(), count=dst.length)
