"""Draws without a seed never repeat."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import output_of

import xnpy


@pytest.mark.parametrize("draw", [xnpy.randn, xnpy.rand_uniform])
def test_draws_without_a_seed_differ_in_each_call_and_thread(device, draw):
    def sample(_):
        random.seed(0), np.random.seed(0)
        return tuple(draw(8, offset=4, device=device).tolist())

    with ThreadPoolExecutor(4) as threads:
        assert len({*threads.map(sample, range(20)), sample(0), sample(0)}) == 22
    assert draw(8, seed=0, device=device).tolist() == draw(8, seed=0, device=device).tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_draws_without_a_seed_differ_after_a_fork():
    code = """
        import os, xnpy
        step = xnpy.capture(lambda: xnpy.randn(4))
        child = os.fork()
        child and os.wait()
        print(xnpy.randn(4).tolist(), step().tolist(), sep="\\n", flush=True)
    """
    assert len(set(output_of(code, "-Wignore::DeprecationWarning").splitlines())) == 4
