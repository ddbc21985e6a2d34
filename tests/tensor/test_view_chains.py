"""Random chains of views, ops and writes, run side by side on NumPy. Small integers keep every result exact."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import xnpy


def axis_of(draw, a):
    return draw(st.integers(-a.ndim, a.ndim - 1))


def subscript(draw, a, like):
    key = draw(arrays.basic_indices(a.shape, allow_newaxis=True, max_dims=5))
    key = key if isinstance(key, tuple) else (key,)
    # With an ellipsis NumPy gives a view even where no axis is left.
    key = key if ... in key else (*key, ...)
    return lambda m, x: x[key]


def permute(draw, a, like):
    axes = draw(st.permutations(range(a.ndim)))
    return lambda m, x: m.permute_dims(x, axes)


def reshape(draw, a, like):
    first = draw(st.sampled_from([n for n in range(1, 7) if a.size % n == 0]))
    # Whether a reshape is a view may differ, so later writes go to a copy.
    return lambda m, x: m.reshape(x, (first, a.size // first)).copy()


def broadcast(draw, a, like):
    shape = (*draw(st.sampled_from([(), (2,)] if a.ndim < 4 else [()])), *(3 if n == 1 else n for n in a.shape))
    return lambda m, x: m.broadcast_to(x, shape) * 1


def arithmetic(draw, a, like):
    other = like(draw(arrays.broadcastable_shapes(a.shape, max_dims=max(a.ndim, 1), min_side=0, max_side=3)))
    name = draw(st.sampled_from(["add", "subtract", "maximum", "minimum"]))
    return lambda m, x: m.clip(getattr(m, name)(x, other[m]), -9, 9)


def choose(draw, a, like):
    return lambda m, x: m.where(m.flip(x) < x, -x, m.abs(x))


def reduce(draw, a, like):
    axes, keepdims = draw(arrays.valid_tuple_axes(a.ndim)), draw(st.booleans())
    name = draw(st.sampled_from(["sum", "max", "min"] if a.size else ["sum"]))
    return lambda m, x: m.clip(getattr(m, name)(x, axis=axes, keepdims=keepdims), -9, 9)


def scan(draw, a, like):
    axis = axis_of(draw, a)
    return lambda m, x: m.clip(np.cumsum(x, axis) if m is np else m.cumulative_sum(x, axis=axis), -9, 9)


def join(draw, a, like):
    axis = axis_of(draw, a)
    return lambda m, x: m.concat([x, m.flip(x, axis=axis)], axis=axis)


def take(draw, a, like):
    axis = axis_of(draw, a)
    ids = np.array(
        draw(st.lists(st.integers(-a.shape[axis], a.shape[axis] - 1), max_size=4)) if a.shape[axis] else [], int
    )
    return lambda m, x: m.take(x, ids if m is np else m.asarray(ids, device=x.device), axis=axis)


def product(draw, a, like):
    other = like((a.shape[-1], 2))
    return lambda m, x: m.clip(x @ other[m], -9, 9) if a.dtype.kind == "f" else x


def update(draw, a, like):
    assigns = draw(st.booleans())

    def step(m, x):
        if assigns:
            x[...] = m.flip(x)
        else:
            x -= m.flip(x)
        return x

    return step


ANY_RANK = [subscript, permute, reshape, broadcast, arithmetic, choose, reduce, update]
WITH_AXES = [subscript, subscript, permute, scan, join, take, product, update]


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_chains_match_numpy(device, dtype, data):
    def like(shape):
        values = np.random.default_rng(math.prod(shape)).integers(-9, 10, shape).astype(dtype)
        return {np: values, xnpy: xnpy.asarray(values, device=device)}

    start = like(data.draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 4, 19]), max_size=3)))
    chain = [(start[xnpy], start[np])]
    for _ in range(data.draw(st.integers(1, 7))):
        ours, theirs = chain[-1]
        step = data.draw(st.sampled_from(ANY_RANK + WITH_AXES * bool(theirs.ndim)))(data.draw, theirs, like)
        chain.append((step(xnpy, ours), np.asarray(step(np, theirs))))
        # Every earlier link too, as a write must reach exactly the views that share its memory.
        for ours, theirs in chain:
            np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
