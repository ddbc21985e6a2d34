import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import output_of

import xnpy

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
    code = "import sys, xnpy; print((xnpy.asarray([1.0]) * 2).item(), 'numba' in sys.modules)"
    with ThreadPoolExecutor(2) as pool:
        assert [text[:3] for text in pool.map(lambda _: output_of(code, XNPY_CACHE_DIR=tmp_path), range(2))] == [
            "2.0"
        ] * 2
    assert output_of(code, XNPY_CACHE_DIR=tmp_path) == "2.0 False" and len(list(tmp_path.glob("cpu/*"))) == 1
