"""Compiled seeded functions give what the plain ones give. `random_functions.py` runs any number of them."""

from concurrent.futures import ThreadPoolExecutor

import fusing
import pytest
from random_functions import Function, same

import xnpy
from xnpy.core.graph.fusion.timeline import Timeline

pytestmark = pytest.mark.filterwarnings("error::xnpy.CompileWarning")


@pytest.mark.parametrize(("name", "first"), [("willing", 1000), ("channels-last", 2000), ("fickle", 3000)])
def test_through_the_defaults(name, first):
    device = fusing.BACKENDS[name]()
    for seed in range(first, first + 60):
        Function(seed).check(device)


@pytest.mark.parametrize("seed", range(24))
def test_on_each_backend(device, seed):
    Function(seed).check(device)


@pytest.mark.parametrize("seed", range(6))
def test_on_many_threads(device, seed):
    """They share one compiled function from its first call on, and each has tensors of its own."""
    function = Function(seed)
    plain = function.on(device)
    compiled = xnpy.compile(plain)

    def work(_):
        return [function.call(compiled, device) for _ in range(5)]

    with ThreadPoolExecutor(8) as pool:
        results = [result for results in pool.map(work, range(8)) for result in results]
    for result in results:
        same(result, function.call(plain, device), function)
    assert "replayed" in compiled.explain()


@pytest.mark.parametrize("question", ["can_move", "stay_unwritten", "writes_an_alias"])
def test_they_notice_a_hazard_that_is_overlooked(monkeypatch, question):
    monkeypatch.setattr(Timeline, question, lambda *_: question != "writes_an_alias")
    device = fusing.BACKENDS["willing"]()
    with pytest.raises((AssertionError, xnpy.XnpyError)):
        for seed in range(200):
            Function(seed).check(device)
