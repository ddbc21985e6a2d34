"""Indexing by tensors, lists and masks, against NumPy."""

import numpy as np
import pytest
from compiled import assert_same, warmed
from drawn import array_of, assert_equal, scattered, shape_of, without_the_host

import xnpy
from xnpy.core import hooks


def drawn_key(random, shape):
    """Its ids broadcast together, and it has at least one array."""
    key, axis, count = [], 0, int(random.integers(0, 4))
    together, has_mask = (count,) if random.random() < 0.7 else (2, count), False
    while axis < len(shape) and (not key or random.random() < 0.85):
        kind, extent = (
            random.choice(["ids", "ids", "mask", "integer", "slice", "slice", "new", "ellipsis"]),
            shape[axis],
        )
        if kind == "ids" and extent and not has_mask:
            extents = [
                random.choice([1, each, each]) for each in together[random.integers(0, len(together) + 1) // 2 :]
            ]
            key.append(np.asarray(random.integers(-extent, extent, extents)).astype(random.choice([np.int8, np.int64])))
        elif kind == "mask" and not any(isinstance(each, np.ndarray) for each in key):
            rank, has_mask = int(random.integers(0, len(shape) - axis + 1)), True
            key.append(np.asarray(random.random(shape[axis : axis + rank]) < 0.5))
            axis += rank - 1
        elif kind == "integer" and extent:
            key.append(int(random.integers(-extent, extent)))
        elif kind == "new" and len(key) < 3:
            key, axis = [*key, None], axis - 1
        elif kind == "ellipsis" and not any(each is ... for each in key):
            skipped = int(random.integers(0, len(shape) - axis))
            rest = [np.array([0])] * (len(shape) - axis - skipped) if all(shape[axis:]) else None
            return (*key, ..., *rest) if rest else drawn_key(random, shape)
        else:
            key.append(slice(random.choice([None, 1]), None, random.choice([None, 2, -1])))
        axis += 1
    return tuple(key) if any(isinstance(each, np.ndarray) and each.ndim for each in key) else drawn_key(random, shape)


def on_device(random, key, device):
    def converted(part):
        form = random.choice(["tensor", "tensor", "list", "array"]) if part.size and part.ndim else "tensor"
        return scattered(random, part, device) if form == "tensor" else part.tolist() if form == "list" else part

    parts = tuple(converted(part) if isinstance(part, np.ndarray) else part for part in key)
    return parts[0] if len(parts) == 1 else parts


@pytest.mark.parametrize("seed", range(4))
def test_drawn_keys_read_and_write_what_numpy_does(device, seed):
    random = np.random.default_rng(seed)
    for _ in range(150):
        array = array_of(random, shape_of(random, 1), xnpy.float32)
        key, x = (
            drawn_key(random, array.shape),
            scattered(random, array, device) if seed % 2 else xnpy.asarray(array, device=device),
        )
        ours, about = on_device(random, key, device), (array.shape, x.layout, key)
        picked = without_the_host(device, lambda x=x, ours=ours: x[ours])
        assert_equal(picked, array[key], about=about)
        # Duplicates get equal values, so it does not matter which of them wins.
        x[ours] = picked * 2
        array[key] = array[key] * 2
        assert_equal(x, array, about=about)
        x[ours] = array[key] = 7.0
        assert_equal(x, array, about=about)


def test_a_value_broadcasts_and_may_overlap(device):
    array = np.arange(24.0, dtype=np.float32).reshape(2, 3, 4)
    x, mask = xnpy.asarray(array, device=device), array[..., 0] > 5
    for target, flags in ((array, mask), (x, xnpy.asarray(mask, device=device))):
        target[flags] = target[0, 2] * 1
        target[:, flags[0]] = target[:, :1] + 1
        target[[1, 0]] = target.copy() if target is array else target
        target[[0, 1], :, [3, 0]] = target[None, :1, :, 1].copy()
        target[flags] += 1
        target[[0, 0]] -= 3
    assert_equal(x, array)


def test_writing_a_few_rows_touches_only_those(tuned):
    cache, rows = xnpy.zeros((4, 8, 1000, 16), device=tuned), xnpy.ones((2, 8, 16), device=tuned)
    ids, places, counts = xnpy.asarray([3, 1], device=tuned), xnpy.asarray([7, 999], device=tuned), []

    def watch(call):
        counts.extend([call.keywords["count"]] if call.method.op.name == "alloc_uninit" else [])
        return call.run()

    hooks.with_hook(watch, lambda: cache.__setitem__((ids, slice(None), places), rows))
    assert max(counts) <= rows.size and cache.sum().item() == cache[ids, :, places].sum().item() == rows.size


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (lambda ids: [0, 3], IndexError, "from -3 to 2, got 3"),
        (lambda ids: ids([-4]), IndexError, "from -3 to 2, got -4"),
        (lambda ids: (ids([0]), ids([4])), IndexError, "ids must be"),
        (lambda ids: (ids([1]), slice(None), ids([-6])), IndexError, "ids must be"),
        (lambda ids: (ids([0]), ids([2**64 - 1], dtype=xnpy.uint64)), IndexError, "ids must be"),
        (lambda ids: (ids([0, 1]), ids([0, 1, 2])), IndexError, "broadcastable"),
        (lambda ids: ids([True, False]), IndexError, r"a mask must be of shape \(3,\)"),
        (lambda ids: ([0], [0], [0], [0]), IndexError, "for 3 axes"),
        (lambda ids: [[0], [0, 1]], ValueError, "rectangular"),
        (lambda ids: ["a"], TypeError, "of integers or bools"),
        (lambda ids: ids([0.0]), TypeError, "an index must be"),
    ],
)
def test_a_bad_key_gets_a_clear_error_and_changes_nothing(device, key, error, message):
    x, key = (
        xnpy.zeros((3, 4, 5), device=device),
        key(lambda values, **options: xnpy.asarray(values, device=device, **options)),
    )
    with pytest.raises(error, match=message):
        x[key].numpy()
    with pytest.raises(error, match=message):
        x[key] = 1.0
        device.synchronize()
    assert not x.any()


@pytest.mark.parametrize("shape", [(0,), (0, 0), (2, 0)])
def test_an_empty_axis_of_a_mask_fits_any_length(device, shape):
    x, mask = xnpy.ones((2, 3, 4), device=device), np.zeros(shape, bool)
    for key in (mask, xnpy.asarray(mask, device=device)):
        x[key] = 0.0
        assert x[key].shape == x.numpy()[mask].shape and x.all()


def test_another_librarys_ids_are_no_integer(device):
    torch, x = pytest.importorskip("torch"), xnpy.arange(6, device=device).reshape(1, 6)
    assert x[:, torch.tensor([1])].tolist() == [[1]] and x[torch.tensor([True])].tolist() == x.tolist()


def test_a_bad_target_or_value_is_refused(device):
    x = xnpy.zeros((3, 4), device=device)
    with pytest.raises(xnpy.ArgumentError, match="repeats no element"):
        xnpy.broadcast_to(x, (2, 3, 4))[[0], :, [1]] = 1.0
    with pytest.raises(xnpy.ArgumentError, match="the value must be broadcastable"):
        x[x == 0] = x[0]
    with pytest.raises(xnpy.DeviceMismatchError):
        x[xnpy.asarray([0], device="cpu" if device == "numpy" else "numpy")]


def test_ids_and_masked_fills_compile(device):
    def function(x, rows, columns):
        y = x * 2
        y[y > 3] = 0.0
        y[rows, :, columns] = x[0, :, 0]
        return y[[2, 0]], y[:, rows, columns], x[rows] ** 2

    fast = warmed(
        function, xnpy.ones((3, 4, 5), device=device), *(xnpy.asarray([0, 1], device=device) for _ in range(2))
    )
    given = (
        xnpy.randn((3, 4, 5), seed=1, device=device) * 3,
        xnpy.asarray([2, -2], device=device),
        xnpy.asarray([4, 0], device=device),
    )
    assert_same(fast(*given), function(*given))
