"""Run this file to append new conformance ids to the newest release's list. It never rewrites a line."""

import collections
import textwrap

from support import ROOT

from xnpy import conformance
from xnpy.conformance.releases import RELEASES, ids_of

RECORD = ROOT / f"conformance/releases/{RELEASES[-1]}.txt"


def current():
    return [case.id for case in conformance.select_cases(large=True)]


def spell(ids):
    """The text that `parse_ids` turns back into these ids."""
    dtypes_of, labels_of = collections.defaultdict(list), collections.defaultdict(list)
    for op, dtype, label in (each.split("/", 2) for each in ids):
        dtypes_of[op, label].append(dtype)
    for (op, label), dtypes in dtypes_of.items():
        labels_of[f"{op}: {' '.join(sorted(dtypes))}"].append(label)
    wrapper = textwrap.TextWrapper(120, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    return "".join(f"{heading}\n{wrapper.fill(' '.join(labels))}\n" for heading, labels in labels_of.items())


def recorded():
    return ids_of(RELEASES[-1])


def append_new(ids, known, record=RECORD):
    """Append those of `ids` that are not `known`, and count them."""
    new = [each for each in ids if each not in known]
    with record.open("a", encoding="utf-8") as file:
        file.write(spell(new))
    return len(new)


if __name__ == "__main__":
    print(f"recorded {append_new(current(), recorded())} new ids")
