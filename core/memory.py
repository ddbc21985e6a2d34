"""A backend's memory figures."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """In bytes, for the device as all instances of the backend use it. Borrowed memory does not count."""

    live: int
    """Held by storages."""
    reserved: int
    """Live, or cached for reuse."""
    peak: int
    """The most that was ever live."""
