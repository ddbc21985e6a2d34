"""Seeded arrays in any layout, and a guard against trips through the host, for the tests that compare with a peer."""

import numpy as np

import xnpy
from xnpy.conformance.data import edge_values
from xnpy.core import hooks


def shape_of(random, least_rank=0, most_rank=4, least=0):
    return tuple(
        random.choice(
            [least, 1, 2, 3, 4, 5], random.integers(least_rank, most_rank + 1), p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2]
        ).tolist()
    )


def array_of(random, shape, dtype, *, edges=0.0):
    """Small values, of which a share are those at which code tends to go wrong."""
    values = (
        random.normal(0, 2, shape)
        if dtype.is_float
        else random.integers(-4 * (dtype.category == "signed"), 2 if dtype is xnpy.bool else 9, shape)
    )
    rare = random.choice(np.array(edge_values(dtype), dtype.numpy), shape)
    return np.where(random.random(shape) < edges, rare, np.asarray(values).astype(dtype.numpy))


def scattered(random, array, device):
    """The array as a view with its axes in any order, some flipped, and gaps between its elements."""
    order, steps = random.permutation(array.ndim), random.choice([1, 1, 1, 2, -1], array.ndim).tolist()
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    whole = xnpy.zeros(shape, dtype=xnpy.DType.from_numpy(array.dtype), device=device)
    view = xnpy.permute_dims(whole[tuple(slice(None, None, step) for step in steps)], np.argsort(order).tolist())
    view[...] = xnpy.asarray(array, device=device)
    return view


def assert_equal(found, expected, tolerance=0.0, *, about=""):
    """Of a tensor or several, and what a peer gives."""
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair, tolerance, about=about)
        return
    assert isinstance(found, xnpy.Tensor), about
    expected = np.asarray(expected)
    if tolerance and expected.dtype.kind == "f":
        np.testing.assert_allclose(found.numpy(), expected, tolerance, tolerance, strict=True, err_msg=str(about))
    else:
        np.testing.assert_array_equal(found.numpy(), expected, strict=True, err_msg=str(about))


def without_the_host(device, work):
    """What `work` returns. On a tuned backend it may read back only single numbers."""

    def watch(call):
        if call.method.op.name == "to_numpy" and call.backend is device:
            assert call.arguments[0].length <= 1, "a tensor was read back"
        return call.run()

    return hooks.with_hook(watch if device.step_kinds else None, work)
