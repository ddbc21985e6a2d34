"""Which ids a `-k` selects."""

import fnmatch
from collections.abc import Sequence


def matching(ids: Sequence[str], keyword: str) -> list[str]:
    """The ids that contain `keyword`. One with a wildcard is a pattern, which must match a whole id."""
    if any(wildcard in keyword for wildcard in "*?["):
        return fnmatch.filter(ids, keyword)
    return [id for id in ids if keyword in id]
