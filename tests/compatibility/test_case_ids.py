"""Plugins name conformance ids in their expected failures, so an id is never removed or renamed."""

import hashlib

import case_ids

import xnpy
from xnpy.conformance.releases import RELEASES, checked_release, ids_of, parse_ids


def test_no_recorded_id_is_gone():
    gone = sorted(case_ids.recorded() - set(case_ids.current()))
    assert not gone, f"{len(gone)} ids are gone:\n" + "\n".join(gone)


def test_every_id_is_recorded():
    new = sorted(set(case_ids.current()) - case_ids.recorded())
    assert not new, "run python tests/helpers/case_ids.py to record these:\n" + "\n".join(new)


def test_recording_keeps_an_id_whose_case_is_gone(tmp_path):
    record = tmp_path / "case_ids.txt"
    record.write_text("fill: bool int64\n  old kept\n")
    assert (
        case_ids.append_new(
            ["fill/bool/kept", "fill/bool/new", "copy/int64/count=7"], parse_ids(record.read_text()), record
        )
        == 2
    )
    old = {"fill/bool/old", "fill/bool/kept", "fill/int64/old", "fill/int64/kept"}
    assert parse_ids(record.read_text()) == old | {"fill/bool/new", "copy/int64/count=7"}


def test_a_release_s_cases_never_change():
    ids = sorted(ids_of("0.1"))
    assert (len(ids), hashlib.sha256("\n".join(ids).encode()).hexdigest()[:16]) == (8606, "40644ca7967c7456")


def test_the_newest_release_is_this_one():
    assert checked_release(xnpy.__version__) == checked_release(None) == RELEASES[-1]
