"""A replay gives what the function would, or the capture is refused. A capture that fails spoils nothing."""

import contextlib
import functools
import inspect
import itertools
import queue
import sys
import threading
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xnpy
from xnpy import nn


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def rebinds_a_total(s, x):
    s.a = s.a + x
    return s.a


def rebinds_a_counter(s, x):
    s.a = s.a + 1
    return x * s.a


def appends_to_a_history(s, x):
    s.history.append(s.history[-1] * 2)
    return x + s.history[-1]


def makes_a_total_at_first(s, x):
    s.made = s.made if hasattr(s, "made") else xnpy.zeros_like(x)
    s.made += x
    return s.made


def makes_a_counter_at_first(s, x):
    s.made = s.made if hasattr(s, "made") else xnpy.zeros(3, device=x.device)
    s.made += 1
    return x + s.made


def keeps_a_view_of_its_argument(s, x):
    s.last = x[1:]


def keeps_what_it_has_written(s, x):
    s.a += 1
    s.last = s.a * 2


def swaps_two_buffers(s, x):
    s.b[...] = s.a + x
    s.a, s.b = s.b, s.a
    return s.a


def slides_a_window(s, x):
    s.history[0] = s.history[0][::-1]
    return x + s.history[0]


def does_more_the_first_time(s, x):
    if not hasattr(s, "table"):
        s.table = xnpy.ones(3, device=x.device)
        s.a += 1
    return x + s.table


def starts_an_average_in_place(s, x):
    s.a[...] = (s.a + x) / 2 if hasattr(s, "is_started") else x
    s.is_started = True


def clears_a_buffer_at_first(s, x):
    if not s.notes:
        s.notes["total"] = s.a.__imul__(0)
    s.notes["total"] += x


def scales_otherwise_at_first(s, x):
    factor, s.is_started = 3.0 if hasattr(s, "is_started") else 2.0, True
    return x * factor


def alternates_by_a_flag(s, x):
    s.is_odd = not getattr(s, "is_odd", False)
    return x + (s.a if s.is_odd else s.b) * 2


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (rebinds_a_total, "s.a + x"),
        (rebinds_a_counter, None),
        (appends_to_a_history, "* 2"),
        (makes_a_total_at_first, "+= x"),
        (makes_a_counter_at_first, "+= 1"),
        (keeps_a_view_of_its_argument, None),
        (keeps_what_it_has_written, "* 2"),
        (swaps_two_buffers, "def "),
        (slides_a_window, "def "),
        (does_more_the_first_time, "+= 1"),
        (starts_an_average_in_place, "/ 2"),
        (clears_a_buffer_at_first, "__imul__"),
        (scales_otherwise_at_first, "x * factor"),
        (alternates_by_a_flag, "return"),
    ],
)
def test_state_that_no_replay_could_move_on_is_refused(device, function, named):
    a, b, c, x = (xnpy.arange(3.0, device=device) for _ in range(4))
    state = types.SimpleNamespace(words=[(i, [i]) for i in range(9000)], a=a, b=b, history=[c], notes={})
    with pytest.raises(xnpy.CaptureError) as refusal:
        xnpy.capture(functools.partial(function, state), x)
    assert (line_of(function, named) if named else __file__) in str(refusal.value)
    assert a.tolist() == b.tolist() == c.tolist() == x.tolist() == [0, 1, 2]
    assert state.a is a and state.b is b and state.history[0].tolist() == [0, 1, 2]


def test_a_swap_is_found_in_closures_and_slots():
    class Buffers:
        __slots__ = ("pair",)

        def step(self):
            self.pair[0][...] += 1
            self.pair = self.pair[::-1]

    def step():
        nonlocal a, b
        a, b = b, a.__iadd__(1)

    a, b, buffers = xnpy.zeros(1), xnpy.zeros(1), Buffers()
    buffers.pair = a, b
    for function, name in ((buffers.step, r"self\.pair\[\d\]"), (step, "[ab]")):
        with pytest.raises(xnpy.CaptureError, match=f"rebinds {name} "):
            xnpy.capture(function)
    assert a is buffers.pair[0] and b is buffers.pair[1]


@pytest.mark.parametrize("holder", [threading.local(), types.ModuleType("settings")])
def test_a_swap_is_found_in_thread_locals_and_modules(holder):
    def step():
        holder.a, holder.b = holder.b, holder.a.__iadd__(1)

    holder.a, holder.b = xnpy.zeros(1), xnpy.zeros(1)
    with pytest.raises(xnpy.CaptureError, match="rebinds"):
        xnpy.capture(step)


def test_a_table_goes_with_constants_and_intermediates_of_the_first_call(device):
    state = types.SimpleNamespace(table=None)

    def function(x):
        table = xnpy.arange(3.0, device=device) * 2 if state.table is None else state.table
        state.table = table.copy() if state.table is None else table
        return xnpy.capture(lambda y: y + xnpy.asarray([1.0], device=device), x)(x) + table

    x = xnpy.ones(3, device=device)
    assert xnpy.capture(function, x)(x).tolist() == [2, 4, 6]


def test_a_weight_that_is_converted_once_and_a_cycle_of_garbage_are_no_state(device):
    layer = types.SimpleNamespace(weight=xnpy.arange(3, device=device))

    def function(x):
        layer.weight = xnpy.astype(layer.weight, x.dtype, copy=False)
        cycle = [x * layer.weight]
        cycle.append(cycle)
        return cycle[0]

    x = xnpy.full(3, 2.0, device=device)
    assert xnpy.capture(function, x)(x).tolist() == [0, 2, 4]


def test_a_cached_table_is_made_once_as_by_the_function(device):
    base = xnpy.ones(3, device=device)
    table = functools.cache(lambda: base * 2)
    step = xnpy.capture(lambda x: x + table(), x := xnpy.zeros(3, device=device))
    base += 10
    assert step(x).tolist() == [2] * 3
    table()[...] = 7
    assert step(x).tolist() == [7] * 3


def interrupt(x):
    raise KeyboardInterrupt


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("ending", [lambda x: x, xnpy.Tensor.tolist, lambda x: {x}, interrupt])
def test_a_table_is_right_however_its_capture_is_nested_or_ends(device, depth, ending):
    table, x = functools.cache(lambda step: xnpy.arange(4.0, device=device)[1:] * step[1]), xnpy.ones(3, device=device)

    class Key(tuple):
        __hash__, __eq__ = (lambda _: 0), (lambda *_: True)

    def nested(level, step, y):
        if level == depth:
            return ending(y + table(Key([None, step])))
        return xnpy.capture(functools.partial(nested, level + 1, step + 1), y)(y)

    with contextlib.suppress(xnpy.CaptureError, TypeError, KeyboardInterrupt):
        replay = xnpy.capture(functools.partial(nested, 1, xnpy.ones(1, device=device)), x)
        assert replay(x).tolist() == [1 + depth, 1 + 2 * depth, 1 + 3 * depth]
    assert table(Key()).tolist() == [depth, 2 * depth, 3 * depth]


@pytest.mark.parametrize("dtype", [xnpy.float32, xnpy.int64])
def test_a_kept_tensor_that_has_no_value_shows_none_of_its_memory(tuned, dtype):
    x, kept = xnpy.ones(64, dtype=dtype, device=tuned), []
    [xnpy.full(64, 77, dtype=dtype, device=tuned) for _ in range(8)]
    with pytest.raises(xnpy.CaptureError):
        xnpy.capture(lambda x: kept.extend([x, x * 2]), x)
    for each in kept:
        np.testing.assert_array_equal(each.numpy(), np.full(64, np.nan if dtype.is_float else 0))


def on_a_thread(work):
    results = []

    def run():
        with contextlib.suppress(xnpy.CaptureError):
            results.append(work())

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return results[0] if results else None


@pytest.fixture(params=["thread", "pool", "queue"])
def elsewhere(request):
    """Runs work on another thread, in one of the ways that programs do, and returns its result."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def through_a_queue(work):
            answers = queue.Queue()
            pool.submit(work).add_done_callback(answers.put)
            return answers.get().result()

        yield {"thread": on_a_thread, "pool": lambda work: pool.submit(work).result(), "queue": through_a_queue}[
            request.param
        ]


WORK = {
    "on the argument": lambda elsewhere, x, state: elsewhere(lambda: x * 2),
    "an export": lambda elsewhere, x, state: elsewhere(lambda: np.asarray(x).size),
    "on a weight": lambda elsewhere, x, state: x + elsewhere(lambda: (state * 2)[1:])[0],
    "a write that is read": lambda elsewhere, x, state: x + elsewhere(lambda: state.__iadd__(1)),
}


@pytest.mark.parametrize("name", WORK)
def test_a_worker_threads_ops_are_refused(device, elsewhere, name):
    x, state = xnpy.ones(3, device=device), xnpy.ones(3, device=device)
    with pytest.raises(xnpy.CaptureError, match="another thread"):
        xnpy.capture(functools.partial(lambda x: WORK[name](elsewhere, x, state)), x)


def test_a_worker_that_only_writes_is_refused_and_an_unrelated_one_is_not(device):
    x, state = xnpy.ones(3, device=device), xnpy.ones(3, device=device)
    with pytest.raises(xnpy.CaptureError, match="another thread"):
        xnpy.capture(lambda: on_a_thread(lambda: state.__iadd__(1).ndim))
    with pytest.raises(xnpy.CaptureError, match="another thread"):
        xnpy.capture(lambda: (state.__iadd__(1), on_a_thread(state.tolist)))
    step = xnpy.capture(lambda y: y + x + on_a_thread(lambda: (x + x).__iadd__(1)[0].item()), x)
    assert step(x).tolist() == [5] * 3


def test_a_model_can_be_captured_while_another_thread_replays_it(device):
    served, x = xnpy.zeros(1, device=device), xnpy.ones(3, device=device)
    is_capturing, has_served = threading.Event(), threading.Event()

    def model(x):
        served[...] += 1
        return x * served

    def paused(x):
        is_capturing.set()
        has_served.wait()
        return model(x)

    step = xnpy.capture(model, x)
    threading.Thread(target=lambda: (is_capturing.wait(), step(x), has_served.set())).start()
    assert xnpy.capture(paused, x[:2])(x[:2]).tolist() == [2, 2]
    with pytest.raises(xnpy.CaptureError, match="another thread did a part"):
        xnpy.capture(lambda: (served + 1, on_a_thread(lambda: step(x).ndim)))


def test_a_strided_example_does_not_freeze_a_second_set_of_values(device):
    x, calls = xnpy.zeros((2, 2), device=device), itertools.count(1)
    for function in (lambda x: x + next(calls), lambda x: x + xnpy.asarray([next(calls) * 1.0], device=device)):
        step = xnpy.capture(function, x.mT)
        assert step(x).tolist() == step(x.mT).tolist()


def test_a_model_may_hold_anything_besides_its_tensors():
    model = types.SimpleNamespace(weight=xnpy.ones(2), owner=weakref.proxy(threading.Event()), history=None)
    for _ in range(1500):
        model.history = types.SimpleNamespace(earlier=model.history, x=model.weight[:1])
    assert xnpy.capture(lambda x: x + model.weight, model.weight)(model.weight).tolist() == [2, 2]
    model.history, model.corpus = None, [0] * 500_000
    tracemalloc.start()
    try:
        xnpy.capture(lambda x: x + model.weight, model.weight)
        assert tracemalloc.get_traced_memory()[1] < 2 * sys.getsizeof(model.corpus)
    finally:
        tracemalloc.stop()


def test_a_table_that_another_thread_makes_meanwhile_is_a_table(device):
    table, x = functools.cache(lambda: xnpy.arange(3.0, device=device)), xnpy.ones(3, device=device)
    assert xnpy.capture(lambda y: y + on_a_thread(table), x)(x).tolist() == [1, 2, 3]


def written_through(view):
    def function(x):
        view(x)[...] = 9.0
        return x

    return function


def read_after_a_write(x):
    flat = xnpy.reshape(x, -1)
    x += 1
    return flat * 1


def read_before_a_write(x):
    total = xnpy.sum(xnpy.reshape(x, -1))
    x += total
    return x


def scattered(x):
    ids = xnpy.asarray([2, 0], device=x.device)
    xnpy.index_add(x, ids, x[:2] + 1, axis=0)
    xnpy.scatter_set(x, ids[:, None], x[2:] * 2, axis=0)
    return x


def replayed(function):
    return lambda x: xnpy.capture(function, x)(x)


STRIDES_MATTER = [
    written_through(lambda x: xnpy.reshape(x, -1)[1:]),
    written_through(lambda x: xnpy.reshape(x.mT, -1)),
    written_through(lambda x: xnpy.reshape(xnpy.reshape(x.mT, -1), (2, -1))),
    written_through(xnpy.contiguous),
    read_after_a_write,
    lambda x: xnpy.as_strided(x[0], 3, 1) + 0,
    replayed(read_after_a_write),
]
STRIDES_DO_NOT = [written_through(lambda x: xnpy.reshape(x, (2, 2, 1, 3))[0]), read_before_a_write, scattered]


@pytest.mark.parametrize("function", STRIDES_MATTER + STRIDES_DO_NOT)
def test_an_argument_must_be_contiguous_only_where_its_strides_matter(device, function):
    def values(*shape):
        return xnpy.reshape(xnpy.arange(float(np.prod(shape)), device=device), shape)

    step = xnpy.capture(function, values(4, 3))
    for make in (lambda: values(5, 4, 3)[2], lambda: values(3, 4).mT, lambda: values(4, 7)[:, :6:2]):
        called, replayed = make(), make()
        if function in STRIDES_MATTER and not called.layout.is_contiguous:
            with pytest.raises(xnpy.ArgumentError, match=f"contiguous, as its strides matter at {__file__}"):
                step(replayed)
        else:
            assert step(replayed).tolist() == function(called).tolist()
        assert replayed.tolist() == called.tolist()


def test_a_strided_argument_is_taken_if_its_reshape_is_a_view(device):
    whole = xnpy.zeros((2, 2, 4), device=device)
    xnpy.capture(written_through(lambda x: xnpy.reshape(x, (-1, 2))[1:]), whole[..., :2])(whole[..., :2])
    assert xnpy.reshape(whole, (4, 4)).tolist() == [[0] * 4, *[[9, 9, 0, 0]] * 3]


def test_arguments_that_overlap_in_part_are_refused_before_a_write(device):
    count, x = xnpy.zeros(1, device=device), xnpy.ones(4, device=device)
    step = xnpy.capture(lambda a, b: (count.__iadd__(1), a.__iadd__(b)), x[1:], x[1:])
    with pytest.raises(xnpy.ArgumentError, match="apart"):
        step(x[1:], x[:-1])
    assert (count.item(), x.tolist()) == (0, [1] * 4)


@pytest.mark.parametrize("draw", [xnpy.randn, xnpy.rand_uniform])
def test_each_replay_draws_afresh_unless_there_is_a_seed(device, draw):
    def noise(x):
        return xnpy.stack([x + draw(8, device=device), x + draw(8, offset=3, device=device)])

    zeros = xnpy.zeros(8, device=device)
    inner = xnpy.capture(noise, zeros)
    outer = xnpy.capture(lambda x: xnpy.concat([inner(x), inner(x)]), zeros)
    rows = [tuple(row) for step in (inner, outer) * 3 for row in step(zeros).tolist()]
    assert len({value for row in rows for value in row}) > 8 * len(rows) - 3
    seeded = xnpy.capture(lambda: draw(8, seed=5, device=device))
    cached = xnpy.capture(table := functools.cache(lambda: draw(8, device=device)))
    assert seeded().tolist() == draw(8, seed=5, device=device).tolist()
    assert cached().tolist() == cached().tolist() == table().tolist() and len(set(table().tolist())) > 6


@pytest.mark.parametrize("link", [lambda y, x: xnpy.concat([y, x]), lambda y, x: nn.pad(y, (0, 4096)) * 2])
def test_a_growing_chain_needs_the_memory_of_a_few_links(tuned, link):
    x = xnpy.ones(4096, device=tuned)
    before = tuned.memory_stats().live
    step = xnpy.capture(lambda x: functools.reduce(link, [x] * 60), x)
    assert tuned.memory_stats().live - before < 3 * step(x).size * 4
