"""An argument that is a storage, a number or None. A kernel takes both an address that may be 0, and a number."""

from xnpy.core.storage import Storage


def address_of(option: float | Storage | None) -> int:
    return option.byte_offset if isinstance(option, Storage) else 0


def number_of(option: float | Storage) -> float:
    return 0 if isinstance(option, Storage) else option
