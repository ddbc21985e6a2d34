"""Windows, soft caps, sinks, packed and paged sequences and partial rotation, against NumPy in float64."""

import itertools

import numpy as np
import pytest
from compiled import no_warnings, replays, signatures
from drawn import assert_equal, without_the_host

import xnpy
from xnpy import nn

pytestmark = no_warnings

HEADS, KV_HEADS, DIM, PAGE, PAGES = 4, 2, 16, 16, 9
SINKS = np.float32([-1, 0, 1.5, 4])
OPTIONS = {
    "plain": {},
    "window": {"window": 3},
    "softcap": {"softcap": 0.7},
    "sinks": {"sinks": SINKS},
    "all": {"window": 18, "softcap": 2.0, "sinks": SINKS, "scale": 0.6},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def tokens(queries, keys):
    return normal((queries, HEADS, DIM), (keys, KV_HEADS, DIM), (keys, KV_HEADS, DIM))


def starts_of(lengths, dtype=np.int64):
    return np.cumsum([0, *lengths]).astype(dtype)


def on(device, value):
    return xnpy.asarray(value.copy(), device=device) if isinstance(value, np.ndarray) else value


def call(device, function, *arguments, **options):
    arguments, options = [on(device, x) for x in arguments], {name: on(device, x) for name, x in options.items()}
    return without_the_host(device, lambda: function(*arguments, **options))


def assert_close(found, expected):
    assert_equal(found, expected.astype(np.float32), 2e-5)


def oracle(q, k, v, mask=0.0, *, causal=False, scale=DIM**-0.5, window=np.inf, softcap=None, sinks=None):
    """For one sequence, as (tokens, heads, dim)."""
    q, k, v = (np.repeat(x.astype(np.float64), HEADS // x.shape[1], axis=1) for x in (q, k, v))
    scores = np.einsum("ihd,jhd->hij", q, k) * scale
    scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
    behind = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    weights = np.exp(scores + mask) * (abs(behind) < window) * ((behind >= 0) | (not causal))
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(np.float64(sinks))[:, None, None])
    return np.einsum("hij,jhd->ihd", weights / np.where(total, total, 1), v)


def packed_oracle(q, k, v, q_starts, kv_starts, **options):
    result = np.zeros((len(q), HEADS, v.shape[2]))
    for (a, b), (c, d) in zip(itertools.pairwise(q_starts), itertools.pairwise(kv_starts), strict=True):
        result[a:b] = oracle(q[a:b], k[c:d], v[c:d], **options)
    return result


def paged(device, k, v, lengths, dtype=np.int64, page_size=PAGE):
    """The pages, table and lengths. Pages are out of order, unused slots hold NaN, and unused entries no page."""
    free, places = iter(np.random.default_rng(sum(lengths)).permutation(PAGES)), []
    table = np.resize(np.array([-7, 2**31 - 1, PAGES], dtype), (len(lengths), 4))
    for row, length in zip(table, lengths, strict=True):
        for step in range(length):
            if not step % page_size:
                row[step // page_size] = next(free)
            places.append((row[step // page_size], step % page_size))
    page, slot = (on(device, x) for x in np.array(places, dtype).T)
    both = [xnpy.full((PAGES, page_size, *x.shape[1:]), np.nan, dtype=xnpy.float32, device=device) for x in (k, v)]
    for pages, x in zip(both, (k, v), strict=True):
        pages[page, slot] = on(device, x)
    return *both, table, np.array(lengths, dtype)


@each_option
@pytest.mark.parametrize("causal", [False, True])
def test_attention(device, options, causal):
    for queries, lengths, masked in ((21, None, False), (5, [21, 9], True), (1, [0, 20], False)):
        q, k, v, mask = normal((2, HEADS, queries, DIM), *[(2, KV_HEADS, 21, DIM)] * 2, (queries, 21))
        kv_len = lengths and np.array(lengths)
        found = call(device, nn.attention, q, k, v, mask if masked else None, causal=causal, kv_len=kv_len, **options)
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        expected = [
            oracle(q[i], k[i, :n], v[i, :n], mask[:, :n] * masked, causal=causal, **options)
            for i, n in enumerate(lengths or [21, 21])
        ]
        assert_close(found, np.stack(expected).swapaxes(1, 2))


@each_option
@pytest.mark.parametrize("causal", [False, True])
def test_packed(device, options, causal):
    (q, k, v), starts = tokens(30, 30), starts_of([0, 5, 0, 1, 24, 0])
    found = call(device, nn.packed_attention, q, k, v, starts, causal=causal, **options)
    assert_close(found, packed_oracle(q, k, v, starts, starts, causal=causal, **options))
    # Among them keys without queries, queries without keys, and more queries than keys.
    (q, k, v), starts = tokens(12, 40), (starts_of([3, 0, 2, 6, 1], np.int32), starts_of([23, 4, 0, 2, 11], np.int32))
    found = call(device, nn.packed_attention, q, k, v, *starts, causal=causal, **options)
    assert_close(found, packed_oracle(q, k, v, *starts, causal=causal, **options))


@pytest.mark.parametrize("starts", [[2, 5, 7], [4, 4], [0]], ids=str)
def test_tokens_of_no_sequence_give_zeros_and_are_not_read(device, starts):
    q, k, v = tokens(10, 10)
    unowned = np.r_[: starts[0], starts[-1] : 10]
    q[unowned] = k[unowned] = v[unowned] = np.nan
    found = call(device, nn.packed_attention, q, k, v, np.array(starts))
    assert not found.numpy()[unowned].any()
    assert_close(found, packed_oracle(q, k, v, starts, starts))


@each_option
@pytest.mark.parametrize(("dtype", "page_size"), [(np.int64, 16), (np.int32, 48)])
@pytest.mark.parametrize("queries", [None, [1, 0, 16, 20, 0]], ids=["one each", "q_starts"])
def test_paged(device, options, dtype, page_size, queries):
    lengths = [1, 17, 16, 53, 0]
    starts = starts_of(queries or [1] * 5, dtype)
    q, k, v = tokens(starts[-1] + (2 if queries else 0), sum(lengths))
    cache = paged(device, k, v, lengths, dtype, page_size)
    found = call(device, nn.paged_attention, q, *cache, q_starts=queries and starts, **options)
    assert_close(found, packed_oracle(q, k, v, starts, starts_of(lengths), causal=True, **options))


def test_pages_before_the_window_may_be_given_away(device):
    q, k, v = tokens(1, 40)
    k_pages, v_pages, table, kv_len = paged(device, k, v, [40])
    table[0, :2] = -1
    found = call(device, nn.paged_attention, q, k_pages, v_pages, table, kv_len, window=8)
    assert_close(found, oracle(q, k, v, causal=True, window=8))


def test_one_recording_serves_other_starts_and_lengths(device):
    fast_packed, fast_paged = xnpy.compile(nn.packed_attention), xnpy.compile(nn.paged_attention)
    q, k, v = tokens(8, 70)
    steps = [([2, 2, 4], [2, 3, 4]), ([1, 1, 1], [3, 4, 5]), ([8, 0, 0], [60, 0, 3]), ([0, 3, 4], [1, 33, 17])]
    for queries, lengths in steps:
        starts = starts_of(queries, np.int32), starts_of(lengths, np.int32)
        expected = packed_oracle(q, k, v, *starts, causal=True)
        assert_close(fast_packed(*(on(device, x) for x in (q, k, v, *starts)), causal=True), expected)
        cache = paged(device, k[: sum(lengths)], v[: sum(lengths)], lengths, np.int32)
        assert_close(fast_paged(*(on(device, x) for x in (q, *cache)), q_starts=on(device, starts[0])), expected)
    for fast in (fast_packed, fast_paged):
        assert (signatures(fast), replays(fast)) == (1, 2), fast.explain()


def assert_reported(device, function, *arguments, **options):
    arguments, options = [on(device, x) for x in arguments], {name: on(device, x) for name, x in options.items()}
    inputs = [*arguments, *options.values()]
    before = [x.numpy().copy() for x in inputs]
    with pytest.raises(xnpy.IndexRangeError):
        function(*arguments, **options).numpy()
    assert_equal(inputs, before)


@pytest.mark.parametrize("bad", [[0, 5, 3], [0, 3, 7], [-1, 3, 6], [0, 3, 2**32 + 6]], ids=str)
def test_bad_starts_are_reported(device, bad):
    (q, k, v), good, bad = tokens(6, 6), np.array([0, 3, 6]), np.array(bad)
    for starts in ((bad,), (bad, good), (good, bad)):
        assert_reported(device, nn.packed_attention, q, k, v, *starts)
    assert_reported(device, nn.paged_attention, q, *paged(device, k, v, [3, 3]), q_starts=bad)


@pytest.mark.parametrize(("page", "length"), [(PAGES, 20), (-1, 20), (2**32, 20), (0, 4 * PAGE + 1), (0, -1)])
def test_bad_pages_and_lengths_are_reported(device, page, length):
    q, k, v = normal((2, HEADS, DIM), *[(PAGES, PAGE, KV_HEADS, DIM)] * 2)
    table, kv_len = np.array([[1, 2, 3, 4], [5, page, 6, 7]]), np.array([3, length])
    assert_reported(device, nn.paged_attention, q, k, v, table, kv_len)
    assert_reported(device, nn.paged_attention, q, k, v, table, kv_len, q_starts=np.arange(3))


@pytest.mark.parametrize(
    ("name", "value"),
    [("window", 0), ("softcap", 0.0), ("softcap", -1.0), ("softcap", np.nan), ("sinks", SINKS[:KV_HEADS])],
)
def test_bad_options_are_refused(device, name, value):
    q, k, v = tokens(1, 1)
    for function, *arguments in (
        (nn.attention, q[:, :, None], k[:, :, None], v[:, :, None]),
        (nn.packed_attention, q, k, v, np.arange(2)),
        (nn.paged_attention, q, *paged(device, k, v, [1])),
    ):
        with pytest.raises(xnpy.ArgumentError, match=f"attention: {name} must"):
            call(device, function, *arguments, **{name: value})


def test_bad_shapes_are_refused(device):
    (q, k, v), starts = tokens(2, 2), np.arange(3)
    pages, table, kv_len = np.zeros((2, PAGE, KV_HEADS, DIM), np.float32), np.array([[0], [1]]), np.array([1, 1])
    for says, function, *arguments in (
        (r"q must .*\(tokens, heads, dim\)", nn.packed_attention, q[None], k, v, starts),
        ("k and v must", nn.packed_attention, q, k[..., :8], v, starts),
        ("k and v must", nn.packed_attention, q, k, v[:1], starts),
        ("heads", nn.packed_attention, q[:, :3], k, v, starts),
        ("q_starts must", nn.packed_attention, q, k, v, starts[:0]),
        ("kv_starts must", nn.packed_attention, q, k, v, starts, starts[:2]),
        ("k_pages and v_pages must", nn.paged_attention, q, k, v, table, kv_len),
        ("page size must .*16", nn.paged_attention, q, pages[:, :8], pages[:, :8], table, kv_len),
        ("block_table must", nn.paged_attention, q, pages, pages, table[:1], kv_len),
        ("kv_len must", nn.paged_attention, q, pages, pages, table, starts),
    ):
        with pytest.raises(xnpy.ArgumentError, match=says):
            call(device, function, *arguments)
    with pytest.raises(xnpy.ArgumentError, match="q_starts must"):
        call(device, nn.paged_attention, q, pages, pages, table, kv_len, q_starts=starts[:2])


def rotated(x, angles, pos, interleaved):
    width, result = angles.shape[1], x.astype(np.float64)
    first, second = (
        (np.s_[: 2 * width : 2], np.s_[1 : 2 * width : 2]) if interleaved else (np.s_[:width], np.s_[width : 2 * width])
    )
    rows = np.reshape(pos, (-1, 1, 1)) + np.arange(x.shape[2])
    turned = (result[..., first] + 1j * result[..., second]) * np.exp(1j * np.float64(angles)[rows])
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize("pos", [2, np.array([4, 1])], ids=["number", "tensor"])
def test_narrow_tables_rotate_the_start_of_each_head(device, interleaved, width, pos):
    q, k, v, angles, *caches = normal(
        (2, HEADS, 3, DIM), *[(2, KV_HEADS, 3, DIM)] * 2, (8, width), *[(2, KV_HEADS, 8, DIM)] * 2
    )
    tables, held, options = (
        (np.cos(angles), np.sin(angles)),
        [on(device, x) for x in caches],
        {"pos": pos, "interleaved": interleaved},
    )
    for found in (
        call(device, nn.rope, q, *tables, **options),
        call(device, nn.rope_and_cache, q, k, v, *tables, *held, **options),
    ):
        assert_close(found, rotated(q, angles, **options))
        assert_equal(found[..., 2 * width :], q[..., 2 * width :])
    for found, cache, new in zip(held, caches, (rotated(k, angles, **options), v), strict=True):
        for row, start in enumerate(np.broadcast_to(pos, 2)):
            cache[row, :, start : start + 3] = new[row]
        assert_close(found, cache)


@pytest.mark.parametrize("width", [0, DIM // 2 + 1])
def test_tables_of_a_bad_width_are_refused(device, width):
    x, table = normal((1, 1, 2, DIM), (2, width))
    for function, *arguments in ((nn.rope, x, table, table), (nn.rope_and_cache, x, x, x, table, table, x, x)):
        with pytest.raises(xnpy.ArgumentError, match="cos and sin must"):
            call(device, function, *arguments)
