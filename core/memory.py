"""A backend's memory figures."""

from typing import NamedTuple


class MemoryStats(NamedTuple):
    """In bytes, for the device as all instances of the backend use it. Borrowed memory does not count."""

    live: int
    """Held by storages."""
    reserved: int
    """Live, or cached for reuse."""
    peak: int
    """The most that was ever live."""
