"""`nn.sample`: its distribution, its seeds, and what it refuses."""

import numpy as np
import pytest
from compiled import no_warnings, replays
from drawn import assert_equal, without_the_host

import xnpy
from xnpy import nn

pytestmark = no_warnings

LOGITS = np.float32([*np.log([0.06, 0.3, 0.02, 0.22, 0.11, 0.16, 0.04, 0.09]) + 3, -np.inf])
OPTIONS = [
    {},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_k": 100},
    {"top_p": 0.6},
    {"min_p": 0.25},
    # In each of these pairs, the other order would keep other tokens.
    {"temperature": 0.5, "top_p": 0.7},
    {"temperature": 2.0, "min_p": 0.5},
    {"top_k": 3, "top_p": 0.7},
    {"top_p": 0.7, "min_p": 0.45},
    {"temperature": 1.5, "top_k": 6, "top_p": 0.85, "min_p": 0.55},
]
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def draw(device, logits, **options):
    logits = xnpy.asarray(logits, device=device)
    options = {name: xnpy.asarray(x, device=device) if np.ndim(x) else x for name, x in options.items()}
    return without_the_host(device, lambda: nn.sample(logits, **options)).numpy()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def many_rows(device):
    """Fewer for the numpy backend, which is slow at each."""
    return np.tile(LOGITS, (20_000 if device.step_kinds else 1500, 1))


def probabilities(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-LOGITS)
    p = np.exp(np.float64(LOGITS[order]) / temperature)
    p[top_k or len(p) :] = 0
    p[np.cumsum(p) - p >= top_p * p.sum()] = 0
    p[p < min_p * p[0]] = 0
    return (p / p.sum())[np.argsort(order)]


def assert_follows(tokens, p):
    counts, expected = np.bincount(tokens, minlength=len(p)), len(tokens) * p
    assert not counts[p == 0].any()
    # By Bernstein's inequality, a fair count strays so far with a chance under 2 exp(-16), which is 2e-7.
    assert (abs(counts - expected) <= np.sqrt(32 * expected * (1 - p)) + 32 / 3).all(), (counts, expected)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_distribution(device, options):
    assert_follows(draw(device, many_rows(device), seed=1, **options), probabilities(**options))


@pytest.mark.parametrize("varied", ["seed", "offset"])
def test_consecutive_seeds_and_offsets_are_as_good(device, varied):
    logits = many_rows(device)
    options = {"seed": np.full(len(logits), 7), varied: np.arange(len(logits))}
    assert_follows(draw(device, logits, **options), probabilities())


def test_greedy(device):
    logits = normal(6, 1001)
    for options in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}):
        np.testing.assert_array_equal(draw(device, logits, **options), logits.argmax(1), str(options), strict=True)


def test_of_equal_logits_the_first_are_kept(device):
    logits = np.tile(np.float32([0, 2, 1, 2, 2, 2]), (200, 1))
    assert set(draw(device, logits, temperature=0)) == {1}
    assert set(draw(device, logits, seed=0, top_k=2)) == {1, 3}


def test_each_row_has_its_own_options(device):
    settings = [DEFAULTS | options for options in [*OPTIONS, {"temperature": 0.0}]]
    logits, choice = np.tile(LOGITS, (240, 1)), np.arange(240) % len(settings)
    tensors = {name: np.array([each[name] for each in settings])[choice] for name in DEFAULTS}
    found = draw(device, logits, seed=3, **tensors)
    for i, options in enumerate(settings):
        np.testing.assert_array_equal(found[choice == i], draw(device, logits, seed=3, **options)[choice == i])


def test_a_seed_and_an_offset_fix_the_draw(device):
    found = [tuple(draw(device, normal(40, 50), seed=s, offset=o)) for s, o in ((0, 0), (0, 0), (1, 0), (0, 1))]
    assert found[0] == found[1]
    assert len(set(found)) == 3


def test_a_row_with_its_own_seed_does_not_depend_on_the_batch(device):
    logits, seeds, offsets = normal(40, 300), np.arange(40) * 977, np.arange(40, dtype=np.int32) % 3
    whole = draw(device, logits, seed=seeds, offset=offsets, top_p=0.9)
    for rows in (np.arange(40)[::-1], [17], [5, 30, 5]):
        found = draw(device, logits[rows], seed=seeds[rows], offset=offsets[rows], top_p=0.9)
        np.testing.assert_array_equal(found, whole[rows])


@pytest.mark.parametrize("seed", [2**64 - 1, np.arange(32)], ids=["one seed", "a seed a row"])
def test_backends_draw_the_same_tokens(tuned, seed):
    for options in ({}, {"temperature": 0.8, "top_k": 200, "top_p": 0.9, "min_p": 0.05}):
        found = [
            draw(each, normal(32, 1001), seed=seed, offset=5, **options) for each in (tuned, xnpy.backend("numpy"))
        ]
        np.testing.assert_array_equal(*found)


def test_draws_without_a_seed_differ(device):
    logits, fast = xnpy.zeros((32, 100), device=device), xnpy.compile(nn.sample)
    found = [tuple(function(logits).numpy()) for function in [nn.sample] * 2 + [fast] * 5]
    assert len(set(found)) == 7
    assert all(len(set(tokens)) > 1 for tokens in found)
    assert replays(fast) == 3, fast.explain()


def test_one_recording_serves_other_offsets(device):
    logits, fast = xnpy.asarray(normal(8, 100), device=device), xnpy.compile(nn.sample)
    for step in range(4):
        found = fast(logits, seed=2, offset=xnpy.asarray([step] * 8, device=device))
        assert_equal(found, nn.sample(logits, seed=2, offset=step).numpy())
    assert replays(fast) == 2, fast.explain()


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2, "top_p": 0.5}], ids=str)
@pytest.mark.parametrize("row", [[9, 8, np.nan], [-np.inf] * 3], ids=str)
def test_a_row_without_a_distribution_is_reported(device, row, options):
    with pytest.raises(xnpy.IndexRangeError, match="sample"):
        draw(device, np.float32([[0, 1, 2], row]), **options)
    assert draw(device, np.float32([[-np.inf, 1, -np.inf]]), **options).tolist() == [1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1.0), ("temperature", np.nan), ("top_k", -1), ("top_p", 1.5), ("top_p", -0.1), ("min_p", 2.0)],
)
def test_bad_options_are_reported(device, name, value):
    with pytest.raises(xnpy.ArgumentError, match=f"sample: {name} must"):
        draw(device, normal(2, 5), **{name: value})
    with pytest.raises(xnpy.IndexRangeError, match=name):
        draw(device, normal(2, 5), **{name: np.array([DEFAULTS[name], value])})


def test_bad_shapes_and_types_are_refused(device):
    for error, says, shape, options in (
        (xnpy.ArgumentError, "rows, vocabulary", (5,), {}),
        (xnpy.ArgumentError, "logits", (2, 0), {}),
        (xnpy.ArgumentError, "top_p", (2, 5), {"top_p": np.ones(3)}),
        (xnpy.ArgumentError, "seed", (2, 5), {"seed": -1}),
        (xnpy.DTypeError, "top_k", (2, 5), {"top_k": np.ones(2)}),
        (xnpy.DTypeError, "top_k", (2, 5), {"top_k": 1.5}),
    ):
        with pytest.raises(error, match=says):
            draw(device, normal(*shape), **options)
