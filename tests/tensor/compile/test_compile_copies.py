"""Models that hold a compiled function, through a deep copy and a pickle."""

import copy
import functools
import inspect
import pickle

import pytest
from compiled import follows, no_warnings, replays

import xnpy
from xnpy import nn

pytestmark = no_warnings


def scaled(model, x):
    return x * model.weight + 1


class Model:
    def __init__(self, part):
        self.weight = xnpy.ones(2)
        self.run = xnpy.compile(part(self))

    def forward(self, x):
        return scaled(self, x)

    __call__ = forward


PARTS = {
    "method": lambda model: model.forward,
    "object": lambda model: model,
    "partial": lambda model: functools.partial(scaled, model),
    "compiled": lambda model: xnpy.compile(model.forward),
}
COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "convert": lambda model: nn.convert(model, device="cpu"),
}
each_part = pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)


@each_part
@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_a_copy_runs_its_own_weights(part, copied):
    model, x = Model(part), xnpy.ones(2)
    for _ in range(3):
        model.run(x)
    twin = copied(model)
    twin.weight = twin.weight * 5
    assert [twin.run(x).tolist() for _ in range(4)] == [[6, 6]] * 4 and replays(twin.run) > 0
    assert model.run(x).tolist() == [2, 2]


@each_part
def test_an_outer_compiled_function_sees_through_it(part):
    model = Model(part)
    run = model.run
    follows(lambda x: run(x) * 2, [lambda: setattr(model, "weight", model.weight + 1)], xnpy.ones(2))


def test_a_capture_sees_through_it():
    class Counter:
        total = xnpy.zeros(2)

        def add(self, x):
            self.total = self.total + x
            return x * 2

    add = xnpy.compile(Counter().add)
    with pytest.raises(xnpy.CaptureError):
        xnpy.capture(lambda x: add(x), xnpy.ones(2))


def test_it_keeps_the_name_and_signature_and_binds_nothing():
    class Holder:
        run = Model(PARTS["method"]).run

    assert (Holder.run.__name__, str(inspect.signature(Holder.run))) == ("forward", "(x)")
    assert Holder().run(xnpy.ones(2)).tolist() == [2, 2]
