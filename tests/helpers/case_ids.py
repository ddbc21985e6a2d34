"""The record of every conformance id there has been. Run this file to append new ids; it never rewrites a line."""

import collections
import itertools
import textwrap

from support import ROOT

from xnpy import conformance

RECORD = ROOT / "tests/compatibility/case_ids.txt"


def current():
    return [case.id for case in conformance.select_cases(large=True)]


def parse(text):
    """A line "op: dtypes" and the indented labels below it stand for every op/dtype/label that they can form."""
    ids, op, dtypes = set(), "", ""
    for line in text.splitlines():
        if line.startswith(" "):
            ids.update(f"{op}/{dtype}/{label}" for dtype, label in itertools.product(dtypes.split(), line.split()))
        elif line and not line.startswith("#"):
            op, dtypes = line.split(":")
    return ids


def spell(ids):
    """The text that `parse` turns back into these ids."""
    dtypes_of, labels_of = collections.defaultdict(list), collections.defaultdict(list)
    for op, dtype, label in (each.split("/", 2) for each in ids):
        dtypes_of[op, label].append(dtype)
    for (op, label), dtypes in dtypes_of.items():
        labels_of[f"{op}: {' '.join(sorted(dtypes))}"].append(label)
    wrapper = textwrap.TextWrapper(120, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    return "".join(f"{heading}\n{wrapper.fill(' '.join(labels))}\n" for heading, labels in labels_of.items())


def recorded(record=RECORD):
    return parse(record.read_text(encoding="utf-8"))


def append_new(ids, record=RECORD):
    """Append those of `ids` that the record lacks, and count them."""
    known = recorded(record)
    new = [each for each in ids if each not in known]
    with record.open("a", encoding="utf-8") as file:
        file.write(spell(new))
    return len(new)


if __name__ == "__main__":
    print(f"recorded {append_new(current())} new ids")
