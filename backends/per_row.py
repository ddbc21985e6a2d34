"""An option that is one number, or a storage with one for each row. A kernel takes both an address and a number."""

from xnpy.core.storage import Storage


def address_of(option: float | Storage) -> int:
    return option.byte_offset if isinstance(option, Storage) else 0


def number_of(option: float | Storage) -> float:
    return 0 if isinstance(option, Storage) else option
