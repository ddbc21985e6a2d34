"""`nn.StaticCache`, against `KVCache` and against attention to the whole sequence."""

import numpy as np
import pytest
from compiled import no_warnings, replays
from drawn import assert_equal, without_the_host

import xnpy
from xnpy import nn

pytestmark = no_warnings

CAPACITY, DIM = 8, 16
eager_and_compiled = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def normal(device, *shapes, seed=0):
    random = np.random.default_rng(seed)
    return [xnpy.asarray(random.standard_normal(shape, np.float32), device=device) for shape in shapes]


def steps(device, batch, count, seed=0):
    return normal(device, *[(batch, 2, count, DIM)] * 2, seed=seed)


def filled(device, lengths):
    """A cache, and the keys and values that each of its rows holds."""
    cache, (k, v) = nn.StaticCache(CAPACITY), steps(device, len(lengths), CAPACITY, seed=9)
    cache.append(k, v)
    cache.truncate(xnpy.asarray(lengths, device=device))
    return cache, [row[:, :, :length] for row, length in zip(np.stack([k.numpy(), v.numpy()], 1), lengths, strict=True)]


def extended(rows, k, v):
    return [np.concatenate(pair, axis=2) for pair in zip(rows, np.stack([k.numpy(), v.numpy()], 1), strict=True)]


def assert_holds(device, cache, rows):
    keys, values, kv_len = cache.append(*steps(device, len(rows), 0))
    assert kv_len.tolist() == cache.lengths.tolist() == [row.shape[2] for row in rows]
    for i, row in enumerate(rows):
        assert_equal([x[i, :, : row.shape[2]] for x in (keys, values)], list(row))


def runner(device, step, compiled):
    return xnpy.compile(step) if compiled else lambda *arguments: without_the_host(device, lambda: step(*arguments))


def test_holds_what_kv_cache_holds(device):
    static, plain = nn.StaticCache(CAPACITY), nn.KVCache(CAPACITY)
    assert static.lengths == 0
    results = []
    for count in (3, 1, 4):
        k, v = normal(device, (2, 2, count, DIM), (2, 2, count, 8), seed=count)
        keys, values, kv_len = without_the_host(device, lambda k=k, v=v: static.append(k, v))
        expected = [x.numpy() for x in plain.append(k, v)]
        assert keys.shape[2] == values.shape[2] == CAPACITY
        assert_equal([x[:, :, : plain.length] for x in (keys, values)], expected)
        results.append(kv_len)
    assert [kv_len.tolist() for kv_len in results] == [[3, 3], [4, 4], [8, 8]]


@eager_and_compiled
@pytest.mark.parametrize(("width", "interleaved"), [(0, False), (DIM // 2, False), (4, True)])
def test_decoding_equals_attention_to_the_whole(device, compiled, width, interleaved):
    cache, (k, v) = nn.StaticCache(CAPACITY), steps(device, 2, CAPACITY)
    q, *tables = normal(device, (2, 4, CAPACITY, DIM), *[(CAPACITY, width)] * 2, seed=1)

    def step(q, k, v):
        if width:
            q, keys, values, kv_len = cache.rope_and_append(q, k, v, *tables, interleaved=interleaved)
        else:
            keys, values, kv_len = cache.append(k, v)
        return nn.attention(q, keys, values, causal=True, kv_len=kv_len)

    turned = [nn.rope(x, *tables, interleaved=interleaved) if width else x for x in (q, k)]
    expected = nn.attention(*turned, v, causal=True).numpy()
    run = runner(device, step, compiled)
    for _ in range(2):
        for span in (slice(3), *(slice(i, i + 1) for i in range(3, CAPACITY))):
            assert_equal(run(*(x[:, :, span].copy() for x in (q, k, v))), expected[:, :, span], 2e-5)
        cache.truncate()
    assert not compiled or replays(run) >= 8, run.explain()


@eager_and_compiled
def test_reordering_between_steps(device, compiled):
    cache, rows = filled(device, [1, 3, 2])

    def step(ids, k, v):
        cache.reorder(ids)
        cache.append(k, v)

    run = runner(device, step, compiled)
    for seed, ids in enumerate(([2, 0, 1], [0, 1, 2], [1, -1, 0], [2, 2, 0])):
        new = steps(device, 3, 1, seed)
        run(xnpy.asarray(ids, dtype=xnpy.int32, device=device), *new)
        rows = extended([rows[i] for i in ids], *new)
        assert_holds(device, cache, rows)
    assert not compiled or replays(run) == 2, run.explain()


@eager_and_compiled
def test_reordering_to_another_batch_size(device, compiled):
    cache, rows = filled(device, [1, 0])
    append = runner(device, cache.append, compiled)
    # Back at the first size, a recording must not write to the buffers that the cache had then.
    for ids, count in (([0, 1], 3), ([1, 0, 0], 1), ([2, 0], 3)):
        cache.reorder(xnpy.asarray(ids, device=device))
        rows = [rows[i] for i in ids]
        for seed in range(count):
            append(*(new := steps(device, len(ids), 1, seed)))
            rows = extended(rows, *new)
        assert_holds(device, cache, rows)


@pytest.mark.parametrize("ids", [[0, 2], [-3, 1], [0, 1, 2]], ids=str)
def test_a_bad_row_is_reported(device, ids):
    cache, rows = filled(device, [2, 3])
    with pytest.raises(xnpy.IndexRangeError):
        cache.reorder(xnpy.asarray(ids, device=device))
        cache.lengths.numpy()
    if len(ids) == len(rows):
        assert_holds(device, cache, rows)


def test_earlier_lengths_undo_the_steps_since(device):
    cache, rows = filled(device, [3, 1])
    earlier = cache.lengths
    cache.append(*steps(device, 2, 2))
    cache.truncate(earlier)
    assert_holds(device, cache, rows)


def test_truncating(device):
    cache, rows = filled(device, [6, 2, 5])
    cache.truncate(4)
    assert_holds(device, cache, [row[:, :, :4] for row in rows])
    cache.truncate(xnpy.asarray([1, 7, -1], dtype=xnpy.int32, device=device))
    cache.append(*(new := steps(device, 3, 2)))
    assert_holds(device, cache, extended([row[:, :, :n] for row, n in zip(rows, [1, 2, 0], strict=True)], *new))


@eager_and_compiled
@pytest.mark.parametrize("rotary", [False, True], ids=["append", "rope_and_append"])
@pytest.mark.parametrize("length", [CAPACITY - 1, CAPACITY])
def test_steps_that_do_not_fit_raise_and_leave_the_row(device, compiled, rotary, length):
    (cache, _), (k, v) = filled(device, [0, 0]), steps(device, 2, 2)
    cos, sin = (make((2 * CAPACITY, DIM // 2), device=device) for make in (xnpy.ones, xnpy.zeros))

    def step():
        return cache.rope_and_append(k, k, v, cos, sin) if rotary else cache.append(k, v)

    run = runner(device, step, compiled)
    for _ in range(3):
        run()
    cache.append(*steps(device, 2, 2))
    cache.truncate(xnpy.asarray([length, 1], device=device))
    buffers = cache.append(*steps(device, 2, 0))[:2]
    before = [x.numpy()[0].copy() for x in buffers]
    with pytest.raises(xnpy.IndexRangeError):
        run()[-1].numpy()
    assert_equal([x[0] for x in buffers], before)
    assert cache.lengths.tolist()[0] == length


def test_bad_arguments_are_refused(device):
    (cache, rows), (k, v) = filled(device, [1, 2]), steps(device, 2, 1)
    for says, function, *arguments in (
        ("capacity", nn.StaticCache, -1),
        (f"at most {CAPACITY} steps", cache.append, *steps(device, 2, CAPACITY + 1)),
        ("k and v must", cache.append, k[0], v[0]),
        ("k must", cache.append, k[:1], v[:1]),
        ("v must", cache.append, k, v[..., :8]),
        ("ids must", cache.reorder, xnpy.asarray([[0, 1]], device=device)),
        ("length must", cache.truncate, -1),
    ):
        with pytest.raises(xnpy.ArgumentError, match=says):
            function(*arguments)
    assert_holds(device, cache, rows)


def test_a_huge_unsigned_length_or_id_does_not_wrap(device):
    cache, rows = filled(device, [2, 3])
    huge = xnpy.asarray([2**64 - 1, 2**64 - 2], dtype=xnpy.uint64, device=device)
    cache.truncate(huge)
    assert_holds(device, cache, rows)
    with pytest.raises(xnpy.IndexRangeError):
        cache.reorder(huge)
        cache.lengths.numpy()
    assert_holds(device, cache, rows)


def test_a_new_cache_for_each_request_is_told_to_keep_one():
    step, x = xnpy.compile(lambda x, cache: cache.append(x, x)[2]), xnpy.ones((1, 2, 5, 8))
    with pytest.warns(xnpy.CompileWarning, match="keep one cache"):
        for _ in range(40):
            step(x, nn.StaticCache(16))
    kept = nn.StaticCache(16)
    for _ in range(5):
        kept.truncate()
        assert step(x, kept).tolist() == [5]
    assert replays(step) > 0
