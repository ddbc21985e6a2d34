"""Loading layers from weights, and converting a model that is made of them."""

import collections
import functools
import pickle
from dataclasses import dataclass
from types import MappingProxyType

import pytest
from compiled import warmed

import xnpy
from xnpy import nn


def weights_of(*names):
    return xnpy.Weights({name: xnpy.ones((2, 2) if name.endswith("weight") else 2) for name in names}, {})


@pytest.mark.parametrize(
    ("wanted", "nearest"),
    [
        ("model.layers.11.mlp.up.weight", "model.layers.11.mlp.up_proj.weight"),
        ("norm.weight", "model.norm.weight"),
        ("gpt.model.norm.weight", "model.norm.weight"),
    ],
)
def test_a_missing_name_suggests_the_nearest(wanted, nearest):
    layers = (f"model.layers.{i}.mlp.{part}_proj.weight" for i in range(300) for part in ("up", "down"))
    weights, prefix = weights_of(*layers, "model.norm.weight"), wanted.removesuffix(".weight")
    for look in (
        lambda: weights[wanted],
        lambda: weights.tensor(wanted),
        lambda: nn.Linear.load(dict(weights), prefix),
    ):
        with pytest.raises(xnpy.MissingWeightError, match=f"with {wanted}, .*; did you mean {nearest}\\?$") as caught:
            look()
        assert isinstance(caught.value, KeyError) and isinstance(caught.value, xnpy.ArgumentError)


def test_a_suggestion_is_plain_text_and_only_made_if_it_is_near():
    with pytest.raises(KeyError, match=r"did you mean 'fc\\x1b.weight'"):
        weights_of("fc\x1b.weight")["fc.weight"]
    with pytest.raises(KeyError, match=r"one without$"):
        weights_of("fc.weight")["zzz"]


def test_weights_list_what_was_never_looked_up():
    weights = weights_of("a.weight", "a.bias", "b.weight", "c.bias", "d.bias", "e.bias")
    nn.Linear.load(weights, "a"), weights.tensor("c.bias"), weights.get("d.bias"), list(weights.items())
    assert "e.bias" in weights and weights.get("none", 3) == 3
    assert weights.unused() == pickle.loads(pickle.dumps(weights)).unused() == ["b.weight", "e.bias"]


def test_a_compiled_function_may_look_weights_up():
    weights = weights_of("a.weight", "b.weight")
    assert warmed(lambda x: x @ weights["a.weight"], xnpy.ones(2))(xnpy.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "layer",
    [nn.Linear, nn.Embedding, nn.RMSNorm, nn.LayerNorm, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d],
)
def test_a_layer_refuses_a_weight_of_the_wrong_rank(layer):
    weight = xnpy.ones((2,) * 5)
    with pytest.raises(xnpy.ArgumentError, match=rf"{layer.__name__}: weight must be of rank \d, got shape"):
        layer(weight)
    with pytest.raises(xnpy.ArgumentError, match=r"load: fc\.weight must be of rank"):
        layer.load({"fc.weight": weight}, "fc")


def test_a_layer_refuses_a_bias_of_the_wrong_rank():
    with pytest.raises(xnpy.ArgumentError, match="bias must be of rank 1"):
        nn.Linear(xnpy.ones((2, 2)), xnpy.ones((2, 2)))


Pair = collections.namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Block:
    norm: nn.RMSNorm
    parts: dict


class Model:
    def __init__(self):
        table = xnpy.randn((10, 64), seed=0)
        self.embedding, self.head, self.device = nn.Embedding(table), nn.Linear(table), table.device
        scaled = nn.Linear(xnpy.ones((64, 48), dtype=xnpy.int8), scale=xnpy.full((), 1e-2))
        self.blocks = [
            Block(nn.RMSNorm(xnpy.ones(64)), {"mlp": Pair(nn.Linear(xnpy.randn((48, 64), seed=1) / 8), scaled)})
        ]
        self.ids, self.config = xnpy.arange(3), {"sizes": [1, 2]}

    def __call__(self):
        x = self.embedding(self.ids)
        for block in self.blocks:
            x = x + block.parts["mlp"].second(block.parts["mlp"].first(block.norm(x)))
        return self.head(x)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("dtype", [None, xnpy.float16])
def test_convert_reaches_every_tensor_and_leaves_the_original(device, dtype, quantize):
    model = Model()
    before, converted = model().numpy(), nn.convert(model, device=device, dtype=dtype, quantize=quantize)
    logits, mlp = converted(), converted.blocks[0].parts["mlp"]
    assert (logits.device, converted.device, logits.dtype) == (device, device, dtype or xnpy.float32)
    assert abs(logits.numpy() - before).max() < 0.02 * abs(before).max()
    assert converted.head.weight is converted.embedding.weight and converted.config is model.config
    assert getattr(converted.head.weight, "format", None) == getattr(mlp.first.weight, "format", None) == quantize
    assert (mlp.second.weight.dtype, mlp.second.scale.dtype, converted.ids.dtype) == ("int8", "float32", "int64")
    assert model().tolist() == before.tolist()


def test_convert_keeps_weights_whole_and_casts_a_quantized_embedding():
    weights = xnpy.Weights({"a.weight": xnpy.ones(2), "a.weight_scale": xnpy.ones(1)}, {"name": "demo"})
    assert weights.unused() == list(weights)
    half = nn.convert(weights, dtype=xnpy.bfloat16)
    assert (type(half), half.metadata, [x.dtype for x in half.values()]) == (
        xnpy.Weights,
        weights.metadata,
        ["bfloat16", "float32"],
    )
    assert half.unused() == weights.unused() == list(weights)
    half["a.weight"]
    assert weights.unused() == list(weights)
    embedding = nn.convert(nn.Embedding(xnpy.quantize(xnpy.ones((2, 32)), "q8_0")), dtype=xnpy.float16)
    assert embedding(xnpy.asarray([0])).dtype is xnpy.float16


def test_convert_refuses_what_would_go_wrong_unseen():
    with pytest.raises(xnpy.ArgumentError, match=r"model\['a'\]\[0\].weight holds a value that would be infinite"):
        nn.convert({"a": [nn.RMSNorm(xnpy.full(2, 1e5))]}, dtype=xnpy.float16)
    with pytest.raises(xnpy.ArgumentError, match="whole blocks of q4_0"):
        nn.convert([xnpy.ones((2, 32)), nn.Linear(xnpy.ones((2, 5)))], quantize="q4_0")
    with pytest.raises(xnpy.ArgumentError, match=r"model\[0\] would go on replaying"):
        nn.convert([xnpy.capture(xnpy.exp, xnpy.ones(1))], dtype=xnpy.float16)


class Holding:
    def __init__(self):
        self.weight = weight = xnpy.ones(2)
        containers = [kind({"w": weight}) for kind in (collections.UserDict, collections.ChainMap, MappingProxyType)]
        self.queue, self.parent = collections.deque([weight]), (self,)
        self.getters = [
            self.get, xnpy.compile(self.get), functools.cache(self.get), functools.partial(Holding.get, self),
            lambda: weight, lambda: self.queue[0], lambda x=weight: x, lambda *, x=weight: x,
            lambda: self.parent[0].weight, *(lambda each=each: each["w"] for each in containers),
        ]  # fmt: skip
        self.circle = [len, lambda: len]
        self.circle.append(self.circle)

    def get(self):
        return self.weight


def test_convert_leaves_no_way_to_an_old_weight():
    half = nn.convert(model := Holding(), dtype=xnpy.float16)
    assert half.weight.dtype is xnpy.float16 and half.parent[0] is half and half.circle is model.circle
    for each in (half, model):
        assert [get() is each.weight for get in each.getters] == [True] * 12


def test_convert_reaches_what_a_decorated_function_holds():
    weight = xnpy.ones(2)

    def get():
        """The weight."""
        return weight

    wrapper = functools.wraps(get)(lambda: get())
    wrapper.weight, wrapper.itself = weight, wrapper
    half = nn.convert(wrapper, dtype=xnpy.float16)
    assert half() is half.__wrapped__() is half.weight and half.weight.dtype is xnpy.float16 and half.itself is half
    assert (half.__name__, half.__doc__) == ("get", "The weight.") and wrapper.weight is wrapper() is weight


@pytest.mark.parametrize("layer", [nn.Linear, nn.Embedding, nn.RMSNorm, nn.LayerNorm, nn.Conv2d, nn.ConvTranspose1d])
def test_a_layer_refuses_a_size_for_its_weight(layer):
    with pytest.raises(xnpy.DTypeError, match=rf"weights, not sizes; {layer.__name__}\.load"):
        layer(4)


def test_a_model_without_tensors_is_not_converted():
    with pytest.raises(xnpy.ArgumentError, match="got a dict without any"):
        nn.convert({"weight": xnpy.ones(2).numpy()}, dtype=xnpy.bfloat16)


def test_a_models_own_dtype_changes_with_its_tensors():
    model = {"weight": xnpy.ones(2), "dtype": xnpy.float32, "sums": xnpy.float32, "ids": {"dtype": xnpy.int64}}
    half = nn.convert(model, dtype=xnpy.float16)
    assert (half["dtype"], half["sums"], half["ids"]["dtype"]) == (xnpy.float16, xnpy.float32, xnpy.int64)
