"""Reading and writing by ids, in tables of any strides."""

import numpy as np
import pytest
from dry_cuda import DryStream, dry_backend

import xnpy
from xnpy import nn
from xnpy.core import hooks
from xnpy.core.hooks import Call
from xnpy.core.storage import Storage
from xnpy.plugin import Indexing, Layout

TABLES = {
    "dense": lambda x: x,
    "rows": lambda x: x[::2],
    "columns": lambda x: x[:, 3:40],
    "transposed": lambda x: x.T,
    "flipped": lambda x: x[::-1, ::-1],
}
IDS = np.array([5, -1, 0, 5, 17])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("view", TABLES)
def test_views_are_read_and_written_as_in_numpy(device, view, axis):
    whole = np.arange(50 * 60, dtype=np.float32).reshape(50, 60)
    ours, ids = xnpy.asarray(whole.copy(), device=device), xnpy.asarray(IDS, device=device)
    x, table, key = TABLES[view](ours), TABLES[view](whole), (slice(None),) * axis + (IDS,)
    spread = xnpy.expand_dims(ids, 1 - axis)
    rows = xnpy.take(x, ids, axis=axis)
    assert np.array_equal(rows.numpy(), table[key])
    assert np.array_equal(xnpy.take_along_axis(x, spread, axis=axis).numpy(), table[key])
    xnpy.index_add(x, ids, rows, axis=axis)
    xnpy.scatter_add(x, spread, rows, axis=axis)
    np.add.at(table, key, 2 * table[key])
    assert np.array_equal(ours.numpy(), whole)
    xnpy.scatter_set(x, spread, -rows, axis=axis)
    table[key] = -rows.numpy()
    assert np.array_equal(ours.numpy(), whole)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_ids_of_any_strides_take_from_a_transposed_table(device, count):
    """With as many ids as entries, the table is transposed first."""
    table, ids = np.arange(30).reshape(5, 6), np.arange(2 * count).reshape(2, count) % 6
    x, given = (xnpy.asarray(each, device=device).T for each in (table, ids))
    assert np.array_equal(xnpy.take(x, given, axis=0).numpy(), table.T[ids.T])


@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.bfloat16])
@pytest.mark.parametrize("view", ["dense", "columns", "transposed"])
@pytest.mark.parametrize("count", [9, 10, 23, 24, 39, 40, 79, 80, 500])
def test_any_share_of_the_rows_is_read_and_written(device, view, dtype, count):
    """On both sides of where the CPU transposes a table of 240 rows, or widens all of it."""
    random = np.random.default_rng(count)
    whole = random.integers(-9, 9, (44, 240) if view == "transposed" else (240, 44)).astype(np.float32)
    ours = xnpy.asarray(whole, dtype=dtype, device=device)
    x, table = TABLES[view](ours), TABLES[view](whole)
    shape = count, table.shape[1]
    shared, own, terms = (
        random.integers(-240, 240, count),
        random.integers(0, 240, shape),
        random.integers(-2, 3, shape),
    )
    ids, src = xnpy.asarray(shared, device=device), xnpy.asarray(terms, dtype=dtype, device=device)
    assert xnpy.take(x, ids, axis=0).tolist() == table[shared].tolist()
    xnpy.index_add(x, ids, src)
    np.add.at(table, shared, terms)
    xnpy.scatter_add(x, xnpy.asarray(own, device=device), src)
    np.add.at(table, (own, np.arange(shape[1])), terms)
    assert ours.tolist() == whole.tolist()
    xnpy.scatter_set(x, ids[:, None], -xnpy.take(x, ids, axis=0))
    table[shared] = -table[shared]
    assert ours.tolist() == whole.tolist()


@pytest.mark.parametrize("columns", [128, 150])
def test_ids_of_their_own_add_into_one_strip_of_halves_or_several(device, columns):
    ids = np.random.default_rng(0).integers(0, 1024, (600, columns))
    x, table = xnpy.zeros((1024, columns), dtype=xnpy.float16, device=device), np.zeros((1024, columns))
    xnpy.scatter_add(x, xnpy.asarray(ids, device=device), xnpy.ones(ids.shape, dtype=x.dtype, device=device))
    np.add.at(table, (ids, np.arange(columns)), 1)
    assert np.array_equal(x.numpy(), table)


def sizes_used_by(work):
    """The length of each allocation, and the count of each op that has one."""
    sizes = []

    def note(call):
        result = Call.run(call)
        sizes.append(result.length if isinstance(result, Storage) else call.keywords.get("count", 0))
        return result

    hooks.with_hook(note, work)
    return sizes


@pytest.mark.parametrize("count", [8, 300])
@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.bfloat16])
@pytest.mark.parametrize("view", [*TABLES, "broadcast"])
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_nothing_is_the_size_of_the_table(name, view, dtype, count):
    backend = xnpy.backend("cpu") if name == "cpu" else dry_backend(DryStream())
    whole = xnpy.empty((4000, 4000), dtype=dtype, device=backend)
    x = TABLES[view](whole) if view in TABLES else xnpy.broadcast_to(whole[0], whole.shape)
    ids, rows = xnpy.arange(count, device=backend), xnpy.zeros((count, x.shape[1]), dtype=dtype, device=backend)
    spread = xnpy.zeros(rows.shape, dtype=xnpy.int64, device=backend)

    def work():
        xnpy.take(x, ids, axis=0), nn.embedding(ids, x)
        for each in (ids[:, None], spread):
            xnpy.take_along_axis(x, each, axis=0)
            if view in TABLES:
                xnpy.scatter_set(x, each, rows), xnpy.scatter_add(x, each, rows), xnpy.index_add(x, ids, rows)

    assert rows.size <= max(sizes_used_by(work)) <= 3 * rows.size < x.size / 2


def test_a_table_that_repeats_cannot_be_written(device):
    x, ids = xnpy.broadcast_to(xnpy.ones(4, device=device), (3, 4)), xnpy.arange(1, device=device)
    with pytest.raises(xnpy.ArgumentError, match="own position"):
        xnpy.index_add(x, ids, xnpy.ones((1, 4), device=device))


@pytest.mark.parametrize(
    ("picked", "ids", "axis", "complaint"),
    [((2, 4), (2, 1), 0, "picked"), ((2,), (2,), 0, "picked"), ((2, 3), (2,), 0, "ids"), ((2, 3), (2, 3), 2, "axis")],
)
def test_a_plan_checks_its_shapes(picked, ids, axis, complaint):
    with pytest.raises(xnpy.ArgumentError, match=complaint):
        Indexing(Layout((5, 3)), Layout(picked), Layout(ids), axis=axis)
