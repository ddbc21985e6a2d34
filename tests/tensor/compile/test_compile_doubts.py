"""What a replay could not repeat runs uncompiled, with one warning that names the line."""

import concurrent.futures
import copy
import gc
import importlib
import itertools
import logging
import random
import sys
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from compiled import assert_same, ramp, refusal, replays

import xnpy
from xnpy import nn
from xnpy.backends.numpy import NumpyBackend, NumpyStorage


def agrees(make, arguments, calls=6):
    """Work that runs two functions from `make`, one of them compiled and never replayed."""

    def work():
        plain, fast = make(), xnpy.compile(make())
        for i in range(calls):
            assert_same(fast(*arguments(i)), plain(*arguments(i)))
        assert replays(fast) == 0
        assert "uncompiled" in fast.explain()

    return work


def ramps(device):
    return lambda i: [ramp(device, 4, start=i)]


@pytest.mark.parametrize("read", [xnpy.Tensor.item, bool, np.asarray, repr, lambda x: x.to_device("numpy").tolist()])
def test_a_read_back(tuned, read):
    def function(x):
        return x * len(str(read(xnpy.max(x))))

    with pytest.warns(xnpy.CompileWarning, match="reads a tensor back.*return the tensor") as caught:
        agrees(lambda: function, ramps(tuned))()
    assert [each.filename for each in caught] == [__file__]


def test_a_condition(device):
    def function(x):
        y = x + 1
        if y[0] > 0:  # here
            return y * 2
        return y

    refusal(agrees(lambda: function, ramps(device)), says="xnpy.where")


@pytest.mark.parametrize("size", [4, 100_000])
def test_an_upload(device, size):
    array = np.zeros(size, np.float32)

    def arguments(i):
        array[...] = i
        return [ramp(device, 4)]

    def function(x):
        return x + xnpy.asarray(array, device=device)[:4]  # here

    refusal(agrees(lambda: function, arguments), says="uploads an array")


def test_an_upload_of_an_argument_of_any_length():
    def function(ids):
        return xnpy.asarray(ids) + 1  # here

    refusal(agrees(lambda: function, lambda i: [np.arange(i + 1)]), says="uploads an array")


def test_a_counter(device):
    class Model:
        def __init__(self):
            self.steps = 0

        def __call__(self, x):
            y = x * self.steps
            self.steps += 1  # here
            return y

    refusal(agrees(Model, ramps(device), calls=200), says="changes steps")


def test_rebinding(device):
    def make():
        h = ramp(device, 4)

        def function(x):
            nonlocal h
            y = h + x
            h = y  # here
            return y * 2

        return function

    refusal(agrees(make, ramps(device)), says="changes h")


def test_a_swap(device):
    def make():
        pair = types.SimpleNamespace(buffers=[ramp(device, 4), ramp(device, 4, start=3)])

        def function(x):
            pair.buffers.reverse()  # here
            return x + pair.buffers[0]

        return function

    refusal(agrees(make, ramps(device)), says="changes pair.buffers[0]")


def test_a_list_that_grows(device):
    def make():
        outputs = []

        def function(x):
            outputs.append(x + 1)  # here
            return xnpy.concat(outputs)

        return function

    refusal(agrees(make, ramps(device), calls=40), says="changes outputs")


def test_a_kv_cache_from_outside(device):
    def function(x, cache):
        step = xnpy.reshape(x + cache.length, (1, 1, 1, 4))
        return nn.attention(step, *cache.append(step, step))  # here

    def work():
        fast, ours, theirs = xnpy.compile(function), nn.KVCache(16), nn.KVCache(16)
        for i in range(6):
            assert_same(fast(x := ramp(device, 4, start=i), ours), function(x, theirs))

    refusal(work, says="changes cache._length")


def test_a_tensor_that_is_kept_out_of_sight(device):
    def make():
        def function(x):
            y = x + 1  # here
            logging.getLogger("kept_by_a_test").kept = y[1:]
            return y

        return function

    refusal(agrees(make, ramps(device)), says="keeps the tensor")


def test_storages_that_the_backend_holds_are_not_kept_tensors():
    class Queueing(NumpyBackend):
        def broadcast_binary(self, *buffers, **options):
            vars(self).setdefault("_queue", []).append(buffers)
            super().broadcast_binary(*buffers, **options)

        def slice(self, storage, *, offset, count):
            view = super().slice(storage, offset=offset, count=count)
            vars(self).setdefault("_bases", weakref.WeakKeyDictionary())[view] = storage
            return view

    fast, x = xnpy.compile(lambda x: (x + x)[1:] * x[1:] - x[1:]), xnpy.asarray([1.0, 2.0, 3.0], device=Queueing())
    assert [fast(x).tolist() for _ in range(4)] == [[6.0, 15.0]] * 4
    assert replays(fast) == 2


def test_a_tensor_from_out_of_sight(device):
    holder = logging.getLogger("found_by_a_test")

    def arguments(i):
        holder.weight = ramp(device, 4, start=i)
        return [ramp(device, 4)]

    def function(x):
        return x * logging.getLogger("found_by_a_test").weight  # here

    refusal(agrees(lambda: function, arguments), says="pass that tensor in")


def test_a_view_beyond_the_argument(device):
    def function(x, y):
        return xnpy.as_strided(x, (2,), (1,), offset=4) + 1  # here

    def arguments(i):
        base = ramp(device, 12, start=i)
        return base[:4], base[4:8] if i < 3 else base[8:]

    refusal(agrees(lambda: function, arguments), says="beyond")


SOURCES = {
    "count": lambda: itertools.count().__next__,
    "generator": lambda: (i * i for i in range(99)).__next__,
    "Random": lambda: random.Random(0).random,
    "Generator": lambda: np.random.default_rng(0).random,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_source_of_numbers(source):
    def make():
        draw = source()
        return lambda x: x * draw()  # here

    refusal(agrees(make, ramps("cpu")), says="uses draw")


SCALE, VIEW, EVENT, MOCK = 2.0, {"scale": 2.0}.values(), threading.Event(), mock.Mock(return_value=2.0)
HIDDEN = {
    "globals": lambda: globals()["SCALE"],
    "eval": lambda: eval("SCALE"),
    "sys.modules": lambda: sys.modules[__name__].SCALE,
    "importlib.import_module": lambda: importlib.import_module(__name__).SCALE,
    "VIEW": lambda: sum(VIEW),
    "EVENT": lambda: float(EVENT.is_set()),
    "MOCK": lambda: MOCK(),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_value_that_could_change_unseen(name):
    read = HIDDEN[name]
    with pytest.warns(xnpy.CompileWarning, match=f"uses {name},"):
        agrees(lambda: lambda x: x * read() + 1, ramps("cpu"))()


def test_a_swap_of_storages(device):
    def make():
        a, b = ramp(device, 4), ramp(device, 4, start=1)

        def function(x):
            a.storage, b.storage = b.storage, a.storage  # here
            return x * a + 1

        return function

    refusal(agrees(make, ramps(device)), says="changes a")


def test_the_random_module():
    def arguments(i):
        random.seed(i)
        return [xnpy.ones(2)]

    def function(x):
        return x * random.random()  # here

    refusal(agrees(lambda: function, arguments), says="xnpy.randn")


def test_work_on_another_thread(device):
    def function(x):
        y = xnpy.zeros_like(x)
        pool.submit(y.__iadd__, x).result()  # here
        return y + 1

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        refusal(agrees(lambda: function, ramps(device)), says="other threads")


def test_a_lock_around_writes(device):
    def make():
        total, lock = xnpy.zeros(4, device=device), threading.Lock()

        def function(x):
            with lock:  # here
                total[...] += x
            return total * 1

        return function

    refusal(agrees(make, ramps(device)), says="a lock")


def test_two_backends(device):
    other = xnpy.backend("cpu" if device == "numpy" else "numpy")

    def function(x, y):
        first = x + 1
        return first, y + 1  # here

    refusal(agrees(lambda: function, lambda i: [ramp(device, 4, start=i), ramp(other, 4)]), says="second backend")


def test_a_setting_that_the_function_changes(device):
    def function(x):
        device.reduced_precision_f32 = True
        y = x + 1  # here
        device.reduced_precision_f32 = False
        return y

    refusal(agrees(lambda: function, ramps(device)), says="setting")


def test_a_check_inside(device):
    def function(x):
        with xnpy.check_finite():  # here
            return x + 1

    refusal(agrees(lambda: function, ramps(device)), says="check_finite")


def test_a_bad_id_that_the_function_catches():
    def function(ids):
        try:
            return xnpy.take(xnpy.arange(4), ids)
        except IndexError:  # here
            return ids * 0

    refusal(agrees(lambda: function, lambda i: [xnpy.asarray([i])]), says="bad id")


def test_a_result_that_cannot_be_made_again(device):
    def function(x):  # here
        y = x + 1
        return lambda: y

    def work():
        fast = xnpy.compile(function)
        assert [fast(xnpy.full(1, i, device=device))().item() for i in range(4)] == [1, 2, 3, 4]

    refusal(work, says="returns a function")


def test_too_much_state():
    vocabulary = list(range(100_000))

    def function(x):
        return x + vocabulary[5]  # here

    refusal(agrees(lambda: function, ramps("cpu")), says="vocabulary[")


def test_a_value_that_keeps_changing():
    def function(x, position):  # here
        return x + position

    refusal(agrees(lambda: function, lambda i: [xnpy.ones(2), i], calls=200), says="position keeps changing")


def test_a_shape_that_keeps_changing():
    def function(x):  # here
        return x + 1

    refusal(agrees(lambda: function, lambda i: [xnpy.ones(i + 1)], calls=200), says="x keeps changing")


def test_a_doubt_about_one_signature_leaves_the_others_compiled(device):
    def function(x, should_read):
        return (x + 1).tolist() if should_read else x + 1  # here

    def work():
        fast, x = xnpy.compile(function), ramp(device, 4)
        for should_read in [True, False] * 4:
            assert_same(fast(x, should_read), function(x, should_read))
        assert replays(fast) == 2

    refusal(work, says="reads a tensor back")


def test_what_is_not_callable():
    with pytest.raises(xnpy.DTypeError, match="compile: function must be callable, got int"):
        xnpy.compile(3)


def test_a_copy_of_a_model_has_state_of_its_own():
    class Model:
        def __init__(self):
            self.weight = xnpy.ones(1)

        @xnpy.compile
        def __call__(self, x):
            return x * self.weight

    first = Model()
    assert [first(xnpy.ones(1)).item() for _ in range(3)] == [1] * 3
    second = copy.deepcopy(first)
    second.weight += 1
    assert (second(xnpy.ones(1)).item(), first(xnpy.ones(1)).item()) == (2, 1)


PHASES_SEEN = 0


@pytest.mark.filterwarnings("error::xnpy.CompileWarning")
def test_the_garbage_collectors_callbacks_are_no_part_of_the_function():
    def callback(phase, info):
        global PHASES_SEEN
        PHASES_SEEN += 1

    def double(x):
        gc.collect(0)
        return x * 2

    fast = xnpy.compile(double)
    gc.callbacks.append(callback)
    try:
        results = [fast(xnpy.ones(2)).tolist() for _ in range(3)]
    finally:
        gc.callbacks.remove(callback)
    assert results == [[2, 2]] * 3 and PHASES_SEEN and replays(fast) == 1


FREED = []


def free():
    FREED.append(1)


class Handle:
    def __del__(self):
        free()


@pytest.mark.parametrize("guard", [lambda storage: Handle(), lambda storage: weakref.finalize(storage, free)])
def test_a_plugins_finalizer_is_not_the_functions_code(guard):
    class Storage(NumpyStorage):
        pass

    class Freeing(NumpyBackend):
        def alloc_uninit(self, dtype, /, *, count):
            storage = Storage(self, dtype, np.empty(count, dtype.numpy))
            storage.guard = guard(storage)
            return storage

    def chain(x):
        return xnpy.sqrt(x * 2 + 2)

    fast, x, before = xnpy.compile(chain), xnpy.ones(2, device=Freeing()), len(FREED)
    assert [fast(x).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert len(FREED) > before and replays(fast) == 1
