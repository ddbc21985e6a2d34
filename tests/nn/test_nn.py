import numpy as np
import pytest
from support import relative_error, wide

import xnpy
from xnpy import nn

IMAGE, FILTERS = (2, 4, 7, 9), (6, 2, 3, 2)

# name, the shapes of the inputs, options, and PyTorch's call if it is not the same
CALLS = [
    *((name, [(3, 33)], {}, None) for name in ("relu", "silu", "sigmoid", "gelu")),
    ("gelu", [(3, 33)], {"approximate": "tanh"}, None),
    ("elu", [(3, 33)], {"alpha": 0.5}, None),
    ("leaky_relu", [(3, 33)], {"negative_slope": 0.2}, None),
    ("softmax", [(3, 4, 5)], {"axis": 0}, lambda F, x: F.softmax(x, 0)),
    ("log_softmax", [(3, 4, 5)], {"axis": 1}, lambda F, x: F.log_softmax(x, 1)),
    ("rms_norm", [(2, 3, 33), (33,)], {"eps": 0.1}, lambda F, x, w: F.rms_norm(x, (33,), w, 0.1)),
    ("layer_norm", [(2, 3, 33), (33,), (33,)], {}, lambda F, x, w, b: F.layer_norm(x, (33,), w, b)),
    ("layer_norm", [(33,)], {}, lambda F, x: F.layer_norm(x, (33,))),
    ("linear", [(2, 3, 8), (5, 8), (5,)], {}, None),
    ("linear", [(8,), (5, 8)], {}, None),
    ("conv1d", [(2, 4, 19), (6, 2, 3), (6,)], {"stride": 2, "padding": 3, "dilation": 2, "groups": 2}, None),
    ("conv1d", [(4, 19), (6, 4, 3)], {}, None),
    ("conv2d", [IMAGE, FILTERS, (6,)], {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}, None),
    (
        "conv_transpose1d",
        [(2, 4, 9), (4, 3, 4), (6,)],
        {"stride": 3, "padding": 1, "output_padding": 2, "groups": 2},
        None,
    ),
    ("conv_transpose2d", [IMAGE, (4, 5, 3, 2)], {"stride": (2, 3), "output_padding": (1, 0), "dilation": 2}, None),
    *(
        (name, [IMAGE], {"kernel_size": (3, 2), "stride": 2, "padding": 1}, None)
        for name in ("max_pool2d", "avg_pool2d")
    ),
    ("max_pool2d", [IMAGE[1:]], {"kernel_size": 2}, None),
    ("upsample_nearest", [IMAGE], {"size": (14, 4)}, lambda F, x: F.interpolate(x, (14, 4))),
    ("upsample_nearest", [(2, 3, 5)], {"size": 12}, lambda F, x: F.interpolate(x, 12)),
    *(
        ("pad", [IMAGE], {"pad": pad, "mode": mode}, None)
        for mode in ("constant", "replicate", "reflect")
        for pad in ((2, 3, 0, 6), (-2, 1, 3, -1))
    ),
    ("pad", [(3,)], {"pad": (1, 0), "value": 7.0}, None),
    ("pad", [(1, 2, 3)], {"pad": (5, 1), "mode": "replicate"}, lambda F, x: F.pad(x, (5, 1), "replicate")),
    (
        "attention",
        [(2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 6)],
        {"causal": True},
        lambda F, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
    ),
    (
        "attention",
        [(2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8), (3, 5)],
        {"scale": 0.2},
        lambda F, *qkvm: F.scaled_dot_product_attention(*qkvm, scale=0.2),
    ),
]


@pytest.mark.parametrize(("name", "shapes", "options", "theirs"), CALLS, ids=[call[0] for call in CALLS])
def test_functions_match_pytorch_on_strided_inputs(device, torch, name, shapes, options, theirs):
    arrays = [np.random.default_rng(seed).normal(size=shape).astype(np.float32) for seed, shape in enumerate(shapes)]
    views = [xnpy.asarray(array[..., ::-1], device=device)[..., ::-1] for array in arrays]
    inputs, functional = map(torch.from_numpy, arrays), torch.nn.functional
    wanted = theirs(functional, *inputs) if theirs else getattr(functional, name)(*inputs, **options)
    assert relative_error(getattr(nn, name)(*views, **options), wanted) < 1e-6


def test_channel_norms_match_pytorch(device, torch):
    x, mean, variance, weight, bias = (
        torch.rand(shape, generator=torch.manual_seed(i)) + 0.5 for i, shape in enumerate([IMAGE, 4, 4, 4, 4])
    )

    def ours(*tensors):
        return [xnpy.asarray(each.numpy(), device=device) for each in tensors]

    functional = torch.nn.functional
    assert (
        relative_error(
            nn.batch_norm(*ours(x, mean, variance, weight, bias)),
            functional.batch_norm(x, mean, variance, weight, bias),
        )
        < 1e-6
    )
    assert (
        relative_error(nn.group_norm(*ours(x), 2, *ours(weight, bias)), functional.group_norm(x, 2, weight, bias))
        < 1e-6
    )


def test_rope_with_positions_and_tables_for_each_entry(device):
    x, cos = xnpy.ones((2, 1, 1, 2), device=device), xnpy.reshape(xnpy.arange(6.0, device=device), (2, 3, 1))
    assert nn.rope(x, cos, cos * 0, pos=xnpy.asarray([2, 1], device=device))[:, 0, 0].tolist() == [[2, 2], [4, 4]]
    assert nn.rope(x, cos[1], cos[1] * 0, pos=xnpy.asarray(2, device=device), interleaved=True)[
        :, 0, 0, 0
    ].tolist() == [5, 5]
    with pytest.raises(ValueError, match="at least 4 rows long for 1 steps from pos 3"):
        nn.rope(x, cos, cos, pos=3)


def test_kv_len_hides_the_rest_of_a_cache(device):
    q, k, v = (xnpy.randn((2, 2, steps, 8), seed=seed, device=device) for seed, steps in enumerate((2, 6, 6)))
    wanted = nn.attention(q, k[:, :, :4], v[:, :, :4], causal=True).numpy()
    k[:, :, 4:] = v[:, :, 4:] = np.nan
    np.testing.assert_allclose(
        nn.attention(q, k, v, causal=True, kv_len=xnpy.asarray(4, device=device)).numpy(), wanted, atol=1e-6
    )


def test_the_causal_mask(device):
    assert nn.apply_causality_mask(xnpy.zeros((2, 3), device=device), offset=1).tolist() == [[0, 0, -np.inf], [0, 0, 0]]


def test_the_kv_cache_grows_truncates_and_refuses_what_does_not_fit(device):
    cache, k = nn.KVCache(4), xnpy.reshape(xnpy.arange(6.0, device=device), (1, 2, 3, 1))
    cache.append(k, -k)
    with pytest.raises(ValueError, match="at most 1 steps"):
        cache.append(k, k)
    with pytest.raises(ValueError, match=r"of shape \(1, 2, 1, 1\)"):
        cache.append(k[:, :1, :1], k[:, :1, :1])
    cache.truncate(1)
    keys, values = cache.append(k, -k)
    assert (cache.length, keys[0, :, :, 0].tolist(), values[0, 1, :, 0].tolist()) == (
        4,
        [[0, 0, 1, 2], [3, 3, 4, 5]],
        [-3, -3, -4, -5],
    )


@pytest.mark.parametrize(
    ("layer", "function", "shapes", "options"),
    [
        (nn.Linear, nn.linear, [(2, 4), (3, 4), (3,)], {}),
        (nn.RMSNorm, nn.rms_norm, [(2, 4), (4,)], {"eps": 0.5}),
        (nn.LayerNorm, nn.layer_norm, [(2, 4), (4,), (4,)], {"remove_mean": False}),
        (nn.Conv1d, nn.conv1d, [(1, 2, 9), (3, 2, 2), (3,)], {"stride": 2}),
        (nn.Conv2d, nn.conv2d, [IMAGE, FILTERS], {"groups": 2}),
        (nn.ConvTranspose1d, nn.conv_transpose1d, [(1, 2, 9), (2, 3, 2), (3,)], {"stride": 2, "output_padding": 1}),
        (nn.ConvTranspose2d, nn.conv_transpose2d, [IMAGE, (4, 2, 2, 2)], {"padding": 1}),
    ],
)
def test_layers_load_by_prefix_and_call_their_function(layer, function, shapes, options):
    x, *parameters = (xnpy.randn(shape, seed=seed) for seed, shape in enumerate(shapes))
    weights = dict(zip(("a.weight", "a.bias"), parameters, strict=False))
    assert layer.load(weights, "a", **options)(x).tolist() == function(x, *parameters, **options).tolist()
    with pytest.raises(ValueError, match=r"with b\.weight"):
        layer.load(weights, "b")


def test_only_a_product_or_a_table_loads_a_quantized_weight():
    weights = {"a.weight": xnpy.quantize(xnpy.ones((2, 32)), "q8_0")}
    assert nn.Linear.load(weights, "a").weight is nn.Embedding.load(weights, "a").weight is weights["a.weight"]
    for layer in (nn.RMSNorm, nn.LayerNorm, nn.Conv1d, nn.ConvTranspose2d):
        with pytest.raises(TypeError, match=rf"{layer.__name__}\.load: a\.weight must be"):
            layer.load(weights, "a")
    with pytest.raises(TypeError, match=r"a\.bias must be"):
        nn.Linear.load({**weights, "a.bias": weights["a.weight"]}, "a")


def test_a_layer_does_not_drop_a_bias_silently():
    with pytest.raises(ValueError, match=r"without a\.bias"):
        nn.RMSNorm.load({"a.weight": xnpy.ones(2), "a.bias": xnpy.ones(2)}, "a")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.rms_norm(x, xnpy.ones(10)), r"rms_norm: weight must be of shape \(9,\), got \(10,\)"),
        (lambda x: nn.linear(x, xnpy.ones((9, 3))), "linear: the shapes"),
        (lambda x: nn.conv2d(x, xnpy.ones((2, 4, 1, 1)), xnpy.ones(3)), r"conv2d: bias must be of shape \(2,\)"),
        (lambda x: nn.conv1d(x, xnpy.ones((2, 4, 1))), "conv1d: x must be of rank 3"),
        (lambda x: nn.pad(x, (9, 0), mode="reflect"), "long enough for reflect"),
        (lambda x: nn.pad(x, (1,)), "a pair for each"),
        (lambda x: nn.gelu(x, approximate="fast"), "one of none, tanh"),
        (lambda x: nn.gated_activation(x[0, 0, 0, 0], x), "gated_activation: gate must be of rank 1"),
        (lambda x: nn.attention(x, x, x, xnpy.ones((7, 8))), "attention: mask must be broadcastable"),
    ],
)
def test_wrong_shapes_and_options_are_named(call, message):
    with pytest.raises(xnpy.ArgumentError, match=message):
        call(xnpy.ones(IMAGE))


def test_the_fused_functions_equal_their_steps_on_views(device):
    wide = xnpy.randn((2, 3, 40), seed=0, device=device)
    gate, up, weight = wide[..., :20], wide[:, ::-1, 20:], wide[0, 0, ::2]
    normed, total = nn.add_rms_norm(gate, up, weight, eps=0.1)
    assert total.tolist() == (gate + up).tolist()
    np.testing.assert_allclose(normed.numpy(), nn.rms_norm(gate + up, weight, eps=0.1).numpy(), rtol=1e-5)
    np.testing.assert_allclose(nn.gated_activation(gate, up).numpy(), (nn.silu(gate) * up).numpy(), rtol=1e-5)
    with pytest.raises(ValueError, match=r"up must be of shape \(2, 3, 20\)"):
        nn.gated_activation(gate, up[0])

    heads = xnpy.permute_dims(xnpy.reshape(wide, (2, 3, 5, 8)), (0, 2, 1, 3))
    q, k, v, (cos, sin) = heads[:, :3], heads[:, 3:4], heads[:, 4:], xnpy.randn((2, 9, 4), seed=1, device=device)
    caches, pos = xnpy.zeros((2, 2, 1, 6, 8), device=device), xnpy.asarray([3, 1], device=device)
    rotated, wanted = nn.rope_and_cache(q, k, v, cos, sin, *caches, pos=pos), np.zeros(caches.shape)
    for entry, start in enumerate(pos.tolist()):
        wanted[:, entry, :, start : start + 3] = nn.rope(k, cos, sin, pos=pos)[entry].numpy(), v[entry].numpy()
    np.testing.assert_allclose(rotated.numpy(), nn.rope(q, cos, sin, pos=pos).numpy(), atol=1e-6)
    np.testing.assert_allclose(caches.numpy(), wanted, atol=1e-6)
    with pytest.raises(ValueError, match="the tables and the caches must be at least 7 rows long"):
        nn.rope_and_cache(q, k, v, cos, sin, *caches, pos=4)
    with pytest.raises(ValueError, match="k_cache must be contiguous"):
        nn.rope_and_cache(q, k, v, cos, sin, *caches[:, :, :, :5])


@pytest.mark.parametrize("dtype", [xnpy.uint8, xnpy.int64])
def test_the_advice_for_an_integer_mask_hides_the_padding(dtype):
    q, mask = xnpy.randn((1, 1, 3, 8), seed=1), xnpy.asarray([[1, 1, 0]], dtype=dtype)
    with pytest.raises(xnpy.DTypeError, match="mask != 0") as refusal:
        nn.attention(q, q, q, mask)
    assert "astype" not in str(refusal.value)
    np.testing.assert_allclose(wide(nn.attention(q, q, q, mask != 0)), wide(nn.attention(q, *[q[:, :, :2]] * 2)), 1e-5)
