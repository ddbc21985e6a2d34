"""Which cases each release has. A file for each release lists the ids that it added, and never loses one."""

import functools
import itertools
from importlib import resources
from typing import Final

from xnpy.core.errors import ArgumentError, needs

RELEASES: Final = ("0.1", "0.2")
"""From the first to the one that this code belongs to."""


def checked_release(release: str | None) -> str:
    """The release that is meant, which is the newest by default. All versions 0.1.x have the cases of 0.1."""
    if release is None:
        return RELEASES[-1]
    if not isinstance(release, str) or (named := ".".join(release.split(".")[:2])) not in RELEASES:
        raise ArgumentError(needs("conformance", "release", " or ".join(map(repr, RELEASES)), repr(release)))
    return named


def parse_ids(text: str) -> set[str]:
    """A line "op: dtypes" and the indented labels below it stand for every op/dtype/label that they can form."""
    ids, op, dtypes = set[str](), "", ""
    for line in text.splitlines():
        if line.startswith(" "):
            ids.update(f"{op}/{dtype}/{label}" for dtype, label in itertools.product(dtypes.split(), line.split()))
        elif line and not line.startswith("#"):
            op, dtypes = line.split(":")
    return ids


@functools.cache
def ids_of(release: str) -> frozenset[str]:
    """The ids that this release and those before it added."""
    files = (resources.files(__name__) / f"{each}.txt" for each in RELEASES[: RELEASES.index(release) + 1])
    return frozenset().union(*(parse_ids(file.read_text(encoding="utf-8")) for file in files))
