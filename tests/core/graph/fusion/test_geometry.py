"""The arithmetic of footprints, against counting their elements."""

import random

import numpy as np

from xnpy.core.footprints import Footprint, may_share
from xnpy.core.graph.fusion.walks import distinct_count, locate


def positions(footprint):
    shape, strides, offset = footprint
    return (offset + np.tensordot(strides, np.indices(shape), 1)).ravel().tolist()


def pairs(count):
    """Views of 48 elements under several shapes: cut, stepped, flipped and permuted."""
    rng = random.Random(0)

    def view():
        x = np.arange(48).reshape(rng.choice([(48,), (6, 8), (4, 12), (2, 3, 8), (2, 6, 2, 2)]))
        cuts = [slice(None)] * 4 + [slice(None, None, -1), slice(None, None, 2), slice(1, None, 2), slice(1, None)]
        x = x[tuple(rng.choice([*cuts, slice(n // 2), slice(n // 2, None)]) for n in x.shape)]
        x = x.transpose(rng.sample(range(x.ndim), x.ndim))
        return Footprint(x.shape, tuple(stride // x.itemsize for stride in x.strides), int(x.flat[0]))

    return [(view(), view()) for _ in range(count)]


def test_footprints_that_are_said_to_share_nothing_do_not():
    apart = [(first, second) for first, second in pairs(3000) if not may_share(first, second)]
    assert len(apart) > 100
    assert not [pair for pair in apart if set(positions(pair[0])) & set(positions(pair[1]))]


def test_the_walks_of_locate_visit_the_same_elements_within_their_loops():
    located = [(part, whole, found) for part, whole in pairs(3000) if (found := locate(part, whole))]
    assert len(located) > 300
    for part, whole, (own, other) in located:
        assert positions(own.of(part)) == positions(part) == positions(other.of(whole))
        for axis, extent in enumerate(whole.shape):
            index = Footprint(whole.shape, tuple(int(each == axis) for each in range(len(whole.shape))))
            assert set(positions(other.of(index))) <= set(range(extent))


def test_broadcasts_are_not_counted_and_other_overlaps_count_as_none():
    counts = [distinct_count(Footprint((3, 4), strides)) for strides in [(4, 1), (0, -1), (2, 1)]]
    assert counts == [12, 4, 0]
