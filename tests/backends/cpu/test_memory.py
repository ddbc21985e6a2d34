import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import output_of

import xnpy
from xnpy import nn
from xnpy.backends.cpu.memory import cache

MIB = 1 << 20


@pytest.fixture
def quiet(tuned):
    """The backend, with nothing cached and no garbage waiting."""
    limit = tuned.cache_limit
    gc.collect()
    tuned.release_memory()
    yield tuned
    tuned.cache_limit = limit


def on_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def test_live_bytes_return_when_another_thread_drops_the_tensor(quiet):
    before = quiet.memory_stats()
    held = [on_new_thread(lambda: xnpy.ones(16 * MIB, device=quiet) + 1)]
    during = quiet.memory_stats()
    assert on_new_thread(lambda: xnpy.sum(held[0]).item()) == 32 * MIB
    on_new_thread(held.clear)
    assert (during.live - before.live, quiet.memory_stats().live) == (64 * MIB, before.live)
    assert during.reserved >= during.live and during.peak >= before.live + 128 * MIB


@pytest.mark.parametrize("limit", [0, 64 * MIB])
def test_the_cache_stays_under_its_cap_and_can_be_given_back(quiet, limit):
    quiet.cache_limit, before = limit, quiet.memory_stats().reserved
    held = [xnpy.empty(n * 64 << 10, dtype=xnpy.uint8, device=quiet) for n in range(1, 129)]
    assert quiet.memory_stats().reserved > 500 * MIB
    while held:
        held.pop()
    for n in range(1, 129):
        xnpy.empty(n * 64 << 10, dtype=xnpy.uint8, device=quiet)
        assert quiet.memory_stats().reserved <= before + limit
    quiet.release_memory()
    assert quiet.memory_stats().reserved <= before


def test_a_backend_without_figures_says_so():
    xnpy.backend("numpy").release_memory()
    assert xnpy.backend("numpy").memory_stats() is None


def test_two_processes_fill_one_kernel_cache_at_once(tmp_path):
    code = "import sys, xnpy; print((xnpy.asarray([1.0]) * 2).item(), 'xnpy.kernels.cpu.frontend' in sys.modules)"
    with ThreadPoolExecutor(2) as pool:
        assert [text[:3] for text in pool.map(lambda _: output_of(code, XNPY_CACHE_DIR=tmp_path), range(2))] == [
            "2.0"
        ] * 2
    assert output_of(code, XNPY_CACHE_DIR=tmp_path) == "2.0 False" and len(list(tmp_path.glob("cpu/*"))) == 1


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (nn.attention, lambda n: [(1, 2, n, 32)] * 3),
        (nn.conv1d, lambda n: [(1, 16, n), (16, 16, 5)]),
        (nn.conv2d, lambda n: [(1, 16, 5, n), (16, 16, 3, 3)]),
        (nn.conv_transpose1d, lambda n: [(1, 16, n), (16, 16, 5)]),
    ],
    ids=["attention", "conv1d", "conv2d", "conv_transpose1d"],
)
def test_the_cpus_scratch_memory_does_not_grow_with_the_length(monkeypatch, op, shapes):
    taken, take, extras = [], cache.take, []
    monkeypatch.setattr(cache, "take", lambda size: taken.append(size) or take(size))
    for length in (200, 2000):
        operands = [xnpy.ones(shape) for shape in shapes(length)]
        taken.clear()
        result = op(*operands)
        extras.append(sum(taken) - 4 * result.size)
    assert 0 <= extras[0] == extras[1]
