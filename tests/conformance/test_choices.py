"""Settings cover every pair of values, and a new dtype, kind or option changes no case that was there."""

import itertools
import json
import math

import pytest
from support import output_of, package_with_dtypes

from xnpy.conformance import select_cases
from xnpy.conformance.cases.choices import Grown, fours, pairs


@pytest.mark.parametrize("sizes", [(3,), (2, 2), (1, 4, 1), (9, 6, 6, 8, 8), (2,) * 10])
def test_pairs_covers_every_value_and_pair(sizes):
    choices = {f"option{number}": range(size) for number, size in enumerate(sizes)}
    settings = list(pairs(**choices))
    for names in itertools.combinations(choices, min(2, len(sizes))):
        found = {tuple(setting[name] for name in names) for setting in settings}
        assert found == set(itertools.product(*(choices[name] for name in names)))
    assert len(settings) <= 3 * max(sizes) ** 2


@pytest.mark.parametrize("first", [(3, 4, 2), (1, 1, 1), (5, 2, 0)])
def test_growth_keeps_every_setting_and_covers_every_new_pair(first):
    before = []
    for added in [(0, 0, 0), (1, 0, 0), (1, 2, 0), (1, 2, 1), (4, 3, 2)]:
        # New values come in front, where they would do the most harm.
        now = {name: range(-more, size) for name, size, more in zip("abc", first, added, strict=True)}
        settings = list(pairs(**{name: Grown(range(values.stop), values) for name, values in now.items()}))
        assert [each for each in before if each not in settings] == []
        assert len(settings) == len({repr(each) for each in settings})
        for one, other in itertools.combinations(now, 2):
            found = {(each.get(one), each.get(other)) for each in settings}
            assert found >= set(itertools.product(now[one], now[other]))
        before = settings


def cases_with(folder, dtypes, kinds):
    """What each case does, by id, in a copy of xnpy that has more dtypes, and more kinds of each family."""
    script = f"""
        import json
        from xnpy.core import kinds
        for family in "UNARY", "BINARY", "COMPARE", "GATE":
            vars(kinds)[family + "_KINDS"] += {kinds}
        from xnpy.conformance import select_cases
        print(json.dumps({{case.id: case.describe() for case in select_cases(large=True)}}))
    """
    return json.loads(output_of(script, path=[package_with_dtypes(folder, **dtypes)]))


@pytest.mark.slow
def test_new_dtypes_and_kinds_add_cases_and_change_none(tmp_path):
    few = {"int24": ("signed", 3, 23), "uint48": ("unsigned", 6, 48)}
    more = {"int40": ("signed", 5, 39), "float24": ("float", 3, 16), "float8_e3m4": ("float", 1, 5)}
    today = {case.id: case.describe() for case in select_cases(large=True)}
    next_release = cases_with(tmp_path / "next", few, ("one",))
    later_release = cases_with(tmp_path / "later", more | few, ("one", "another"))
    for old, new in (today, next_release), (next_release, later_release):
        assert [id for id in old if new.get(id) != old[id]] == []

    def ops_in(dtype):
        return {id.split("/")[0] for id in later_release if id.split("/")[1] == dtype}

    assert ops_in("int24") == ops_in("int32") and ops_in("float24") >= ops_in("float64")
    assert {"to_dtype", "copy_strided", "gather"} <= ops_in("float8_e3m4")
    assert not {"binary", "compare", "reduce", "top_k", "gemm"} & ops_in("float8_e3m4")
    assert any(id.startswith("gather/int24/") and "ids=uint48" in id for id in next_release)
    assert any(id.startswith("gated_activation/float24/another,") for id in later_release)


@pytest.mark.parametrize("sizes", [(3, 3, 4, 2, 2, 3, 3, 3, 2, 2, 2), (3, 3, 2, 2, 2, 2, 2, 2, 2, 2), (4, 4, 4, 2)])
def test_every_four_values_meet(sizes):
    rows = [list(each.values()) for each in fours(**{f"option{i}": range(size) for i, size in enumerate(sizes)})]
    for group in itertools.combinations(range(len(sizes)), 4):
        assert len({tuple(row[i] for i in group) for row in rows}) == math.prod(sizes[i] for i in group)
    assert len(rows) < 400
