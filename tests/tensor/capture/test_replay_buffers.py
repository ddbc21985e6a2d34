"""A replay works on the caller's own buffers, and still gives fresh results."""

import collections
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import xnpy
from xnpy import nn
from xnpy.backends.numpy import NumpyBackend


class Counting(NumpyBackend):
    def __init__(self):
        self.calls = collections.Counter()

    def copy_strided(self, dst, src, /, **layouts):
        self.calls["copy"] += 1
        super().copy_strided(dst, src, **layouts)

    def capture(self, work):
        self.calls["capture"] += 1
        return super().capture(work)


@pytest.mark.parametrize(
    ("function", "view"),
    [
        (lambda a, b: xnpy.exp(a) * b, lambda x: x),
        (lambda a, b: xnpy.exp(a) * b, lambda x: x[1:]),
        (lambda a, b: a.__iadd__(b).ndim, lambda x: x),
        (lambda a, b: a.__iadd__(b).ndim, lambda x: x[::-1, 1::2]),
        (lambda a, b: a @ b, lambda x: x.mT),
        (lambda a, b: a + b, lambda x: xnpy.broadcast_to(x[1], (3, 4))),
        (lambda a, b: tuple((a + b).mT), lambda x: x),
    ],
)
def test_a_short_function_is_replayed_without_a_copy(function, view):
    device = Counting()
    called, replayed = ([view(xnpy.randn((4, 4), seed=seed, device=device)) for seed in (1, 2)] for _ in range(2))
    step, wanted = xnpy.capture(function, *replayed), function(*called)
    device.calls.clear()
    got = step(*replayed)
    assert not device.calls
    assert repr((got, replayed)) == repr((wanted, called))


def test_the_ops_between_the_arguments_and_the_results_go_to_the_backends_capture():
    device = Counting()
    x = xnpy.zeros(1 << 16, device=device)
    step = xnpy.capture(lambda x: xnpy.exp(xnpy.sin(xnpy.sqrt(xnpy.tanh(xnpy.sin(x))))), x)
    assert step(x)[0].item() == 1 and device.calls == {"capture": 1}


def test_results_share_no_element_with_each_other_or_with_a_later_call(device):
    def function(x):
        y = x + 1
        return y, y, y[1:], xnpy.broadcast_to(x * 2, (2, 3)), x, xnpy.asarray([5.0] * 3, device=device)

    x = xnpy.zeros(3, device=device)
    step = xnpy.capture(function, x)
    results = [*step(x), *step(x)]
    for result in results:
        result += 1
    assert [xnpy.max(result).item() for result in results] == [2, 2, 2, 1, 1, 6] * 2 and x.tolist() == [0] * 3


def test_a_small_view_does_not_keep_a_large_result_alive(device):
    x = xnpy.arange(4096.0, device=device)
    last = xnpy.capture(lambda x: (x * 2)[-2:], x)(x)
    assert (last.tolist(), len(last.storage)) == ([8188, 8190], 2)


def test_the_work_of_a_replay_grows_with_its_arguments_and_no_faster(device):
    def python_calls(count):
        tensors, calls = [xnpy.zeros(2, device=device) for _ in range(count)], []
        step = xnpy.capture(lambda *tensors: [x.__iadd__(1).ndim for x in tensors], *tensors)
        step(*tensors)
        sys.setprofile(lambda *_: calls.append(1))
        step(*tensors)
        sys.setprofile(None)
        assert tensors[-1].tolist() == [2, 2]
        return len(calls)

    assert python_calls(400) < 11 * python_calls(40)


@pytest.mark.parametrize("holder", ["outside", "argument"])
def test_threads_take_turns_whatever_their_strides(holder):
    count = xnpy.zeros((300, 300), device="numpy")
    step = xnpy.capture(lambda x: (count if holder == "outside" else x).__iadd__(1)[0, 0], count.mT)
    other = xnpy.zeros_like(count) if holder == "outside" else count
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda x: [step(x) for _ in range(500)], (other, other.mT)))
    assert xnpy.min(count).item() == 1000


def test_a_backend_may_be_decorated_and_hold_on_to_its_allocations():
    class Holding(NumpyBackend):
        def __init__(self):
            self.allocations = []

        def alloc_uninit(self, dtype, /, *, count):
            self.allocations.append(super().alloc_uninit(dtype, count=count))
            return self.allocations[-1]

    calls = []

    def logged(name, method):
        return lambda *arguments, **keywords: calls.append(name) or method(*arguments, **keywords)

    for name in ("slice", "copy_strided"):
        setattr(Holding, name, logged(name, getattr(Holding, name)))
    x = xnpy.asarray([[1.0, 2.0], [3.0, 4.0]], device=Holding())
    step = xnpy.capture(lambda x: (x.mT, -x[1] * 2), x)
    calls.clear()
    assert [each.tolist() for each in step(x)] == [[[1, 3], [2, 4]], [-6, -8]]
    assert {"slice", "copy_strided"} <= set(calls)


def test_a_capture_does_not_swallow_a_pending_bad_id():
    class Pending(NumpyBackend):
        def to_numpy(self, src, /):
            raise xnpy.IndexRangeError("left by an earlier op")

    x = xnpy.ones((2, 2), device=Pending())
    with pytest.raises(xnpy.IndexRangeError, match="left by an earlier op"):
        xnpy.capture(lambda x: x + xnpy.asarray([1.0, 2.0], device=x.device), x.mT)


def test_a_result_on_another_device_is_refused():
    elsewhere = xnpy.ones(2, device="numpy")
    with pytest.raises(xnpy.DeviceMismatchError, match="a result on numpy"):
        xnpy.capture(lambda x: (x + 1, elsewhere), xnpy.ones(2))


def test_settings_are_frozen_for_the_ops_on_arguments_too(cuda):
    device = type(cuda)()
    fine, ones = xnpy.full((256, 256), 1 + 2**-12, device=device), xnpy.ones((256, 256), device=device)
    step = xnpy.capture(xnpy.matmul, fine, ones)
    device.reduced_precision_f32 = True
    assert (step(fine, ones)[0, 0].item(), (fine @ ones)[0, 0].item()) == (256.0625, 256)
    assert step(fine, ones).device is device


def test_an_argument_may_be_the_position_or_the_offset(device):
    def function(x, pos):
        return nn.rope(x, table, table, pos=pos) + xnpy.randn(x.shape, seed=1, offset=pos, device=device)

    table, x = xnpy.randn((8, 2), seed=0, device=device), xnpy.ones((1, 1, 2, 4), device=device)
    positions = xnpy.asarray([0, 5], device=device)
    step = xnpy.capture(function, x, positions[:1])
    assert step(x, positions[1:]).tolist() == function(x, positions[1:]).tolist() != step(x, positions[:1]).tolist()


VIEWS = [lambda x: x, lambda x: x, lambda x: x.mT, lambda x: x[::-1], lambda x: x[:, ::-1].mT]
STEPS = [
    lambda x, y: x + y,
    lambda x, y: xnpy.tanh(x),
    lambda x, y: x / 4,
    lambda x, y: xnpy.maximum(x, y[1]),
    lambda x, y: xnpy.concat([x[1:], y[:1]]),
    lambda x, y: xnpy.where(x > y, x, 0.5),
    lambda x, y: x.__imul__(0.5),
    lambda x, y: x.__iadd__(y),
    lambda x, y: (x[1].__iadd__(1), x)[1],
    lambda x, y: (x.__setitem__(0, y[:, 1]), x)[1],
]


def random_function(seed):
    def function(state, *arguments):
        choose, tensors = random.Random(seed), [state, *arguments]
        for _ in range(choose.choice([1, 3, 10, 30])):
            x, y = (choose.choice(VIEWS)(choose.choice(choose.choice([tensors, tensors[-2:]]))) for _ in range(2))
            tensors.append(choose.choice(STEPS)(x, y))
        return [choose.choice(VIEWS)(x)[choose.randrange(2) :] for x in (tensors[-1], *choose.choices(tensors, k=2))]

    return function


@pytest.mark.parametrize("side", [3, 1100])
def test_random_programs_of_views_and_writes_replay_as_they_run(tuned, side):
    side = side if tuned.name != "cpu" else min(side, 100)
    start, replays = xnpy.randn((5, side, side), seed=0, device=tuned), 0
    for seed in range(150):
        function, choose = random_function(seed), random.Random(-seed)
        called, replayed = start.copy(), start.copy()
        views = choose.choices(VIEWS, k=2)
        step = xnpy.capture(lambda *xs: function(replayed[0], *xs), *(view(start[1]) for view in views))  # noqa: B023
        for turn in range(3):
            views, places = views if turn < 2 else choose.choices(VIEWS, k=2), choose.choices(range(5), k=2)
            is_apart = len({0, *places}) == 3
            try:
                got = step(*(view(replayed[i]) for view, i in zip(views, places, strict=True)))
            except xnpy.ArgumentError:
                assert not is_apart
            else:
                wanted = function(called[0], *(view(called[i]) for view, i in zip(views, places, strict=True)))
                assert all(xnpy.all(x == y).item() for x, y in zip(got, wanted, strict=True)), seed
                replays += 1
            assert xnpy.all(replayed == called).item(), seed
    assert replays > 300
