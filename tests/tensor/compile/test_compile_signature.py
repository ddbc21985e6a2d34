"""Whatever a function depends on may change between calls."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from compiled import assert_same, follows, no_warnings, ramp, replays, signatures, warmed

import xnpy
from xnpy import nn

pytestmark = no_warnings

SCALE = 2.0


def scale():
    return SCALE


def test_the_first_call_runs_the_second_is_recorded_and_later_ones_replay(device, capsys):
    @xnpy.compile
    def gated(a, b):
        print("ran")
        return nn.silu(a) * b

    for i, expected in enumerate(["ran\n", "ran\n", "", ""]):
        a, b = ramp(device, 576, start=i), ramp(device, 576, start=2 * i)
        assert_same(gated(a, b), nn.silu(a) * b)
        assert capsys.readouterr().out == expected


def test_a_few_signatures_in_turn_each_replay_from_their_third_call(device):
    def squared(x):
        return x * x

    def function(x, mode):
        return squared(x) + 1 if mode == "square" else sum([x * k for k in range(x.shape[0])], x)

    fast = xnpy.compile(function)
    calls = [(ramp(device, n), mode) for mode in ("sum", "square") for n in (1, 2, 3)]
    for turn in range(4):
        for call in calls:
            assert_same(fast(*call), function(*call))
        assert replays(fast) == max(turn - 1, 0) * len(calls), fast.explain()


class Mode(enum.Enum):
    ONE, TWO = 1, 2


@pytest.mark.parametrize(
    "values",
    [
        [1, 1.0, True, np.float32(1), np.int64(1)],
        [0.0, -0.0, float("nan")],
        [(1, 2), (1.0, 2), [1, 2], {1: 2}, {True: 2}, {1, 2}, {1.0, 2}],
        [{"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2)],
        ["a", b"a", None, Mode.ONE, Mode.TWO, xnpy.int32, slice(1), slice(1.0), range(2), 1j],
    ],
    ids=["ones", "zeros", "containers", "orders", "others"],
)
def test_plain_values_differ_by_type_and_bits(values):
    def function(x, value):
        return x + 1, repr(value)

    fast, x = xnpy.compile(function), xnpy.ones(2)
    for value in values * 4:
        assert fast(x, value)[1] == repr(value)
    assert replays(fast) == 2 * len(values)


def test_each_part_of_a_tensors_form_makes_a_signature(device):
    def function(x):
        return xnpy.reshape(x, -1) + 1

    base, fast = ramp(device, 4, 4), xnpy.compile(function)
    flat = ramp(device, 20)
    forms = [
        base,
        base.T,
        xnpy.flip(base, axis=0),
        base[:2],
        xnpy.astype(base, xnpy.int32),
        xnpy.reshape(flat[1:17], (4, 4)),
    ]
    for x in forms * 3:
        assert_same(fast(x), function(x))
    assert replays(fast) == signatures(fast) == len(forms)


def test_a_read_only_argument_is_refused_as_in_a_plain_call():
    def function(x):
        x += 1

    fast, array = warmed(function, xnpy.ones(4)), np.ones(4, np.float32)
    array.flags.writeable = False
    for _ in range(3):
        with pytest.raises(xnpy.ArgumentError, match="writable"):
            fast(xnpy.from_dlpack(array))
    assert array.tolist() == [1] * 4


VIEW_USERS = {
    "broadcast": lambda x, y: x * y[0],
    "product": lambda x, y: x @ y.T,
    "where": lambda x, y: xnpy.where(x > y, x, y),
    "attention": lambda x, y: nn.attention(x[None, None], y[None, None], y[None, None]),
    "convolution": lambda x, y: nn.conv1d(x[None], y[:, :, None][:, :4]),
    "pool": lambda x, y: nn.max_pool2d(x[None, None], 2) + 1,
    "concat": lambda x, y: xnpy.concat([x, y], axis=1),
    "clip": lambda x, y: xnpy.clip(x, -1.0, 2.0) + xnpy.sum(y),
    "strided": lambda x, y: xnpy.as_strided(x, (2,), (3,), offset=1) * 2,
}


@pytest.mark.parametrize("function", VIEW_USERS.values(), ids=VIEW_USERS)
def test_views_at_other_offsets_share_a_recording(device, function):
    first, second, fast = ramp(device, 6, 4, 16), ramp(device, 6, 4, 16, start=5), xnpy.compile(function)
    for i in (3, 4, 0, 5, 1):
        x, y = first[i, :, :8], second[i, :, :8]
        assert_same(fast(x, y), function(x, y))
    assert replays(fast) == 3


@pytest.mark.parametrize("order", [1, -1])
def test_arguments_that_overlap_have_signatures_of_their_own(device, order):
    def function(a, b):
        a += 1
        for _ in range(3):
            a += xnpy.sum(b)
        return b * 2, a is b

    def pairs(x):
        a = x[:4]
        return [(a, x[8:12]), (a, a), (a, x[:4]), (a, x[2:6]), (x[4:8], x[2:6]), (x[:8:2], x[1:8:2])][::order]

    fast = xnpy.compile(function)
    for which in [*range(6)] * 4:
        ours, theirs = ramp(device, 12), ramp(device, 12)
        assert_same(fast(*pairs(ours)[which]), function(*pairs(theirs)[which]))
        assert_same(ours, theirs)
    assert replays(fast) == 12


def test_an_argument_may_overlap_a_weight(device):
    def make():
        weight = ramp(device, 8)

        def function(x):
            x *= 2
            return xnpy.cumulative_sum(xnpy.cumulative_sum(weight[:4] + x))

        return function, [ramp(device, 4), ramp(device, 4), weight[:4], weight[4:]], weight

    (function, theirs, their_weight), (other, ours, our_weight) = make(), make()
    fast = xnpy.compile(other)
    for which in [0, 1, 0, 2, 2, 2, 3, 3, 3, 0]:
        assert_same(fast(ours[which]), function(theirs[which]))
        assert_same(our_weight, their_weight)
    assert replays(fast) == 4


def test_globals_of_the_functions_that_it_calls(device, monkeypatch):
    def change(name, value):
        return lambda: monkeypatch.setitem(globals(), name, value)

    changes = [change("SCALE", 3.0), change("SCALE", ramp(device, 4)), change("scale", lambda: 7.0)]
    follows(lambda x: x * scale(), changes, ramp(device, 4))


def test_closures_and_defaults(device):
    weight = ramp(device, 4)

    def inner(x, bias=1.0, *, gain=1.0):
        return (x * weight + bias) * gain

    def rebind():
        nonlocal weight
        weight = weight + 1

    def write():
        weight[...] += 1

    changes = [
        write,
        rebind,
        write,
        lambda: setattr(inner, "__defaults__", (2.0,)),
        lambda: inner.__kwdefaults__.update(gain=3.0),
    ]
    follows(lambda x: inner(x), changes, ramp(device, 4))


def test_attributes_of_instances_and_classes(device):
    class Base:
        gain = 1.0

        def shifted(self, x):
            return x + 1

    class Model(Base):
        def __init__(self):
            self.weight, self._scale, self.bias = ramp(device, 4), 2, None

        @property
        def scale(self):
            return self._scale * self.gain

        def __call__(self, x):
            y = self.shifted(x) * self.weight * self.scale
            return y if self.bias is None else y + self.bias

    model = Model()
    assignments = [
        (model, "_scale", 3), (model, "weight", ramp(device, 4, start=1)), (Base, "gain", 2.0), (Model, "gain", 3.0),
        (model, "gain", 4.0), (model, "bias", ramp(device, 4)), (model, "bias", None),
        (Base, "shifted", lambda _, x: x - 1),
    ]  # fmt: skip
    follows(model, [functools.partial(setattr, *each) for each in assignments], ramp(device, 4))


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


Pair = collections.namedtuple("Pair", "value other")
VARIABLE = contextvars.ContextVar("variable")


def by_attribute(holder, read=lambda holder: holder.value):
    return functools.partial(read, holder), functools.partial(setattr, holder, "value")


def by_key(holder, key):
    return lambda: holder[key], functools.partial(holder.__setitem__, key)


def replaced(make, read):
    holder = [None]
    return lambda: read(holder[0]), lambda value: holder.__setitem__(0, make(value))


def cached_object():
    @functools.cache
    def settings():
        return Slotted(None)

    return lambda: settings().value, lambda value: setattr(settings(), "value", value)


def imported():
    sys.modules["settings_for_a_test"] = module = types.ModuleType("settings_for_a_test")

    def read():
        from settings_for_a_test import value

        return value

    return read, functools.partial(setattr, module, "value")


def looked_up():
    table = {}
    get = table.get
    return lambda: get("value"), functools.partial(table.__setitem__, "value")


def decorated_call():
    kept = None

    class Layer:
        @contextlib.contextmanager
        def __call__(self):
            yield kept

    def read(layer=Layer()):  # noqa: B008
        with layer() as found:
            return found

    def write(new):
        nonlocal kept
        kept = new

    return read, write


def weakly():
    holder = types.new_class("Holder")()
    reference = weakref.ref(holder)
    return lambda: reference().value, functools.partial(setattr, holder, "value")


def cached_dict(decorator):
    settings = decorator(lambda: {"value": None})
    return lambda: settings()["value"], lambda value: settings().update(value=value)


def within(container):
    holder = types.new_class("Holder")()
    members = container([holder])
    return lambda: next(iter(members)).value, functools.partial(setattr, holder, "value")


def of_a_metaclass():
    meta = type("Meta", (type,), {})
    cls = meta("Settings", (), {})
    return lambda: cls.value, functools.partial(setattr, meta, "value")


def of_another_base():
    cls = type("Settings", (type("Base", (), {}),), {})
    return lambda: cls.value, lambda value: setattr(cls, "__bases__", (type("Base", (), {"value": value}),))


def of_a_member():
    member = enum.Enum("Kind", {"A": [None]}).A
    return lambda: member.value[0], functools.partial(member.value.__setitem__, 0)


def special():
    holder = types.SimpleNamespace()
    return lambda: holder.__value__, functools.partial(setattr, holder, "__value__")


def dispatched():
    function = functools.singledispatch(lambda _: None)
    return lambda: function(1), lambda value: function.register(int, lambda _: value)


PLACES = {
    "namespace": lambda: by_attribute(types.SimpleNamespace()),
    "slots": lambda: by_attribute(Slotted(None)),
    "module": lambda: by_attribute(types.ModuleType("settings")),
    "class": lambda: by_attribute(types.new_class("Settings")),
    "function": lambda: by_attribute(lambda: None),
    "thread-local": lambda: by_attribute(threading.local()),
    "getattr": lambda: by_attribute(types.SimpleNamespace(), lambda holder: getattr(holder, "VALUE".lower())),
    "list": lambda: by_key([None], 0),
    "deque": lambda: by_key(collections.deque([None]), 0),
    "dict": lambda: by_key({}, "a"),
    "dict by number": lambda: by_key({}, 1),
    "defaultdict": lambda: by_key(collections.defaultdict(float), "a"),
    "UserDict": lambda: by_key(collections.UserDict(), "a"),
    "ChainMap": lambda: by_key(collections.ChainMap(), "a"),
    "namedtuple": lambda: replaced(lambda value: Pair(value, 0), lambda pair: pair.value),
    "closure": lambda: replaced(lambda value: lambda: value, lambda function: function()),
    "partial": lambda: replaced(lambda value: functools.partial(lambda a: a, a=value), lambda function: function()),
    "proxy": lambda: replaced(lambda value: types.MappingProxyType({"a": value}), lambda mapping: mapping["a"]),
    "context": lambda: (lambda: VARIABLE.get(), VARIABLE.set),
    "cached": cached_object,
    "cached dict": lambda: cached_dict(functools.cache),
    "cached dict, bounded": lambda: cached_dict(functools.lru_cache),
    "set": lambda: within(set),
    "frozenset": lambda: within(frozenset),
    "enum": of_a_member,
    "metaclass": of_a_metaclass,
    "bases": of_another_base,
    "special name": special,
    "singledispatch": dispatched,
    "import": imported,
    "bound builtin": looked_up,
    "weak": weakly,
    "decorated __call__": decorated_call,
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_each_place_for_a_value_or_a_tensor(place):
    read, write = place()
    write(2.0)
    values = [3.0, ramp("cpu", 4), ramp("cpu", 4, start=1), 5.0]
    follows(lambda x: x * read() + 1, [functools.partial(write, value) for value in values], xnpy.ones(4))


def test_a_number_behind_a_cache_that_is_cleared():
    source = Slotted(2.0)
    cached = functools.cache(lambda: source.value)

    def change():
        source.value = 3.0
        cached.cache_clear()

    follows(lambda x: x * cached() + 1, [change], xnpy.ones(2))


def test_instances_with_as_many_attributes_but_other_ones():
    class Model:
        gain = 1.0

        def __call__(self, x):
            return x * self.gain + 1

    named, tuned = Model(), Model()
    named.name, tuned.gain = "plain", 3.0
    fast, x = warmed(Model.__call__, named, xnpy.ones(2)), xnpy.ones(2)
    assert_same(fast(tuned, x), tuned(x))


def test_a_weight_whose_storage_or_layout_is_assigned_to(device):
    first, second = ramp(device, 8), ramp(device, 8, start=2)
    weight = first[:4]
    assignments = [("layout", first[4:].layout), ("storage", second.storage), ("layout", first[::2].layout)]
    follows(lambda x: x * weight + 1, [functools.partial(setattr, weight, *each) for each in assignments], first[1:5])


def test_functions_of_xnpy_and_builtins_that_are_patched(monkeypatch):
    layer = nn.Linear(ramp("cpu", 4, 4))
    changes = [
        lambda: monkeypatch.setattr(nn, "silu", nn.relu),
        lambda: monkeypatch.setattr(xnpy, "sin", xnpy.cos),
        lambda: monkeypatch.setattr(nn.Linear, "__call__", lambda _, x: x),
        lambda: monkeypatch.setitem(globals(), "pow", max),
    ]
    follows(lambda x: layer(xnpy.nn.silu(xnpy.sin(x))) * pow(2, 3), changes, ramp("cpu", 4))


def test_numbers_in_a_small_array(device):
    sigmas = np.array([1.0, 2.0])
    fast, x = xnpy.compile(lambda x: x * float(sigmas[1]) + 1), ramp(device, 4)
    for value in (2.0, 3.0):
        sigmas[1] = value
        for _ in range(4):
            assert_same(fast(x), x * value + 1)
    assert replays(fast) == 3


def test_layers_and_quantized_weights(device):
    weights = [ramp(device, 32, 32, start=i) / 8 for i in range(3)]
    layers = [nn.Linear(xnpy.quantize(weights[0], "q8_0")), nn.LayerNorm(weights[1][0], weights[1][1])]
    changes = [
        lambda: layers.__setitem__(0, nn.Linear(xnpy.quantize(weights[1], "q4_0"))),
        lambda: setattr(layers[0].weight, "packed", xnpy.quantize(weights[2], "q4_0").packed),
        lambda: layers.__setitem__(1, dataclasses.replace(layers[1], eps=100.0)),
        lambda: layers.append(nn.Linear(weights[2])),
    ]
    follows(lambda x: functools.reduce(lambda x, layer: layer(x), layers, x), changes, ramp(device, 2, 32))


def test_keywords_and_new_objects_with_the_same_structure(device):
    def function(batch, *, scale=1.0, **extra):
        return batch.value["x"][0] * scale + sum(extra.values())

    fast = xnpy.compile(function)
    for i in range(4):
        batch = Slotted({"x": [ramp(device, 4, start=i)]})
        for keywords in ({}, {"scale": 2.0}, {"bias": ramp(device, 4, start=2 * i)}):
            assert_same(fast(batch, **keywords), function(batch, **keywords))
    assert replays(fast) == 6


def test_a_backends_settings(device, monkeypatch):
    fast = warmed(lambda x: x @ x, x := ramp(device, 8, 8))
    monkeypatch.setattr(device, "reduced_precision_f32", True)
    for _ in range(3):
        fast(x)
    assert (signatures(fast), replays(fast)) == (2, 2)


def test_state_that_the_code_does_not_name_does_not_matter(device):
    class Server:
        def __init__(self):
            self.weight, self.requests, self.random = ramp(device, 4), 0, np.random.default_rng()
            self.vocabulary = {str(i): i for i in range(100_000)}

        @xnpy.compile
        def forward(self, x):
            return x * self.weight + 1

    server = Server()
    for _ in range(5):
        server.requests += 1
        server.forward(ramp(device, 4))
    assert replays(server.forward) == 3


def test_a_table_that_the_first_call_makes(device):
    class Model:
        table = None

        @functools.cached_property
        def ones(self):
            return xnpy.ones(4, device=device)

        def __call__(self, x):
            if self.table is None:
                self.table = ramp(device, 4)
            return x * self.table + self.ones

    model, x = Model(), ramp(device, 4)
    assert_same(warmed(model, x)(x), model(x))


def test_tables_behind_an_lru_cache(device):
    @functools.lru_cache(maxsize=4)
    def tables(n):
        return ramp(device, n), ramp(device, n, start=1)

    def function(x):
        cos, sin = tables(len(x))
        return x * cos + sin, sin[1:]

    fast = warmed(function, x := ramp(device, 4))
    tables(4)[0][...] = 5
    assert_same(fast(x), function(x))
    kept = weakref.ref(tables(4)[0].storage)
    tables.cache_clear()
    assert kept() is None
    for _ in range(5):
        assert_same(fast(x), function(x))
    assert replays(fast) > 2


def test_a_tensor_that_is_rebound_before_each_call_is_neither_recorded_again_nor_kept(device):
    state = types.SimpleNamespace(h=ramp(device, 4))
    fast = xnpy.compile(lambda x: state.h * 0.5 + x)
    for i in range(10):
        old, expected = weakref.ref(state.h.storage), state.h * 0.5 + i
        state.h = fast(xnpy.full(4, float(i), device=device))
        assert_same(state.h, expected)
        assert old() is None
    assert replays(fast) == 8


def test_instances_share_a_methods_recording_and_nothing_else(device):
    class Layer:
        def __init__(self, start):
            self.weights = [ramp(device, 4, 4, start=start + i) / 4 for i in range(6)]

        def plain(self, x):
            for weight in self.weights:
                x = xnpy.tanh(x @ weight)
            return x

        fast = xnpy.compile(plain)

    layers = [Layer(i) for i in range(3)]
    for i in range(12):
        for layer in layers:
            assert_same(layer.fast(x := ramp(device, 2, 4, start=i)), layer.plain(x))
        layers[0].weights[0][...] *= -1
        layers[1].weights[i % 6] = ramp(device, 4, 4, start=i) / 4 if i > 8 else layers[1].weights[i % 6]
    assert replays(Layer.fast) == 34
    gc.disable()
    try:
        references = [weakref.ref(layer), weakref.ref(layer.weights[0].storage)]
        del layer, layers
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_class_and_static_methods_in_either_order():
    class Model:
        gain = 2

        @xnpy.compile
        @classmethod
        def outer(cls, x):
            return x * cls.gain

        @classmethod
        @xnpy.compile
        def inner(cls, x):
            return x * cls.gain

        @xnpy.compile
        @staticmethod
        def static(x):
            return x * 2

    for method in (Model().outer, Model().inner, Model().static):
        assert [method(xnpy.ones(1)).item() for _ in range(3)] == [2] * 3
        assert replays(method) == 1
