import itertools

from hypothesis import given
from hypothesis import strategies as st

from xnpy.core.spans import Region, clusters

spans = st.tuples(st.integers(0, 1), st.integers(0, 20), st.integers(0, 6)).map(lambda x: (x[0], x[1], x[1] + x[2]))


def bytes_of(*spans):
    return {(space, byte) for space, start, stop in spans for byte in range(start, stop)}


@given(st.lists(spans), st.lists(spans), spans)
def test_a_region_meets_what_shares_a_byte_with_it(first, added, other):
    region = Region(first)
    for span in added:
        region.add(span)
    assert region.meets(other) == bool(bytes_of(*first, *added) & bytes_of(other))


@given(st.lists(spans))
def test_clusters_lie_apart_and_each_hangs_together(given):
    groups = [[given[i] for i in group] for group in clusters(given)]
    assert sorted(itertools.chain(*groups)) == sorted(span for span in given if bytes_of(span))
    assert not any(bytes_of(*first) & bytes_of(*second) for first, second in itertools.combinations(groups, 2))
    assert all(bytes_of(*group[:i]) & bytes_of(group[i]) for group in groups for i in range(1, len(group)))
