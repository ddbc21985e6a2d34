"""Activations, pools, resizing, padded convolutions and recurrent layers, against PyTorch on seeded arguments."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from compiled import assert_same, warmed
from drawn import array_of, assert_equal, scattered, without_the_host
from PIL import Image
from support import live_bytes, relative_error

import xnpy
from xnpy import nn


@pytest.fixture
def compare(device, torch):
    random = np.random.default_rng(0)

    def check(name, arrays, *arguments, tolerance=2e-5, **options):
        """An array may be given by its shape."""
        arrays = [array_of(random, each, xnpy.float32) if isinstance(each, tuple) else each for each in arrays]
        theirs = {"dim" if key == "axis" else key: value for key, value in options.items()}
        given = [each if each is None else torch.from_numpy(each) for each in arrays]
        expected = getattr(torch.nn.functional, name)(*given, *arguments, **theirs)
        tensors = [each if each is None else scattered(random, each, device) for each in arrays]
        found = without_the_host(device, lambda: getattr(nn, name)(*tensors, *arguments, **options))
        assert_equal(found, expected.numpy(), tolerance, about=(name, arrays[0].shape, arguments, options))

    return check


def test_activations(compare):
    x = np.float32([-np.inf, -1e30, -90, -20, -3, -1e-6, 0, 1e-6, 0.7, 3, 19, 21, 50, 90, 1e30, np.inf, np.nan, 2])
    for name in ("softplus", "hardswish", "hardsigmoid", "mish", "glu"):
        compare(name, [x], tolerance=1e-6)
        compare(name, [(3, 40)], tolerance=1e-6)
    compare("softplus", [x], beta=0.3, threshold=5)
    compare("glu", [(2, 6, 5)], axis=1)
    for shapes in (((2, 3, 4, 5), (3,)), ((2, 3), (3,)), ((7,), (1,)), ((), (1,))):
        compare("prelu", shapes)


def test_small_results_of_activations_keep_their_digits(device):
    x = np.float32([-80, -30, -10])
    for function, wanted in ((nn.softplus, np.log1p(np.exp(x))), (nn.mish, x * np.tanh(np.log1p(np.exp(x))))):
        np.testing.assert_allclose(function(xnpy.asarray(x, device=device)).numpy(), wanted, rtol=1e-5)


def test_norms(compare):
    for p, axis in itertools.product((1, 2, 3, 0.5, np.inf), (1, -1, (0, 2))):
        compare("normalize", [(2, 3, 40)], p=p, axis=axis)
    compare("normalize", [np.zeros((2, 3), np.float32)])
    compare("instance_norm", [(2, 3, 7)])
    compare("instance_norm", [(2, 3, 4, 5), None, None, (3,), (3,)], eps=0.1)
    compare("instance_norm", [(2, 3, 7), (3,), np.float32([1, 2, 3])], use_input_stats=False)


def test_rearranging(compare):
    for shape, factor in (((2, 8, 3, 5), 2), ((9, 2, 2), 3), ((2, 1, 3, 4, 2, 2), 1)):
        compare("pixel_shuffle", [shape], factor)
    compare("pad", [(2, 3, 4, 5)], (2, 5, 0, 1), mode="circular")
    for classes in (-1, 9):
        compare("one_hot", [np.array([[0, 4], [2, 2]])], classes)


@pytest.mark.parametrize("bad", [-1, 3])
def test_one_hot_refuses_an_id_outside_its_classes(device, bad):
    with pytest.raises(IndexError):
        nn.one_hot(xnpy.asarray([0, bad], device=device), 3).numpy()


@pytest.mark.parametrize("rank", [1, 2])
def test_pools(compare, rank):
    random = np.random.default_rng(rank)
    for _ in range(60):
        window, stride = (tuple(random.integers(1, 5, rank).tolist()) for _ in range(2))
        padding = tuple(int(random.integers(0, each // 2 + 1)) for each in window)
        shape = (*(2, 3)[random.integers(2) :], *random.integers(4, 12, rank).tolist())
        options = {"stride": stride, "padding": padding, "ceil_mode": bool(random.integers(2))}
        compare(f"max_pool{rank}d", [shape], window, **options)
        compare(f"avg_pool{rank}d", [shape], window, **options, count_include_pad=bool(random.integers(2)))
        for kind in ("avg", "max"):
            compare(f"adaptive_{kind}_pool{rank}d", [shape], tuple(random.integers(1, 14, rank).tolist()))
    compare(f"max_pool{rank}d", [(1, 2, *[2] * rank)], 3, stride=2, ceil_mode=True)
    compare("adaptive_avg_pool2d", [(1, 2, 5, 7)], (None, 3))


def test_an_infinity_reaches_only_the_windows_that_hold_it(compare):
    x = np.float32([[[1, 2, np.inf, 4, 5, 6, 7]]])
    compare("adaptive_avg_pool1d", [x], 5)
    compare("avg_pool1d", [x], 3, stride=2, padding=1, count_include_pad=False)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"])
def test_interpolate(compare, mode):
    random, is_smooth = np.random.default_rng(0), mode.endswith(("linear", "cubic"))
    for turn in range(60):
        rank = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, 1 + turn % 3)
        shape, options = (2, 3, *random.integers(3, 20, rank).tolist()), {"mode": mode}
        if turn % 2:
            options["size"] = tuple(random.integers(1, 30, rank).tolist())
        else:
            options["scale_factor"] = tuple(random.choice([0.37, 0.5, 1, 1.7, 2, 3], rank).tolist())
            options["recompute_scale_factor"] = bool(random.integers(2))
        if is_smooth:
            options |= {"align_corners": bool(random.integers(2)), "antialias": rank == 2 and bool(random.integers(2))}
        width = options["size"][-1] if turn % 2 else int(shape[-1] * options["scale_factor"][-1])
        # PyTorch's antialiasing is wrong for a width of 1, which the next test covers.
        compare("interpolate", [shape], **options | ({"antialias": False} if width == 1 else {}), tolerance=5e-5)


@pytest.mark.parametrize("size", [(20, 1), (3, 5)])
def test_antialiasing_is_pillows(device, size):
    pixels = np.random.default_rng(0).random((7, 16), np.float32)
    for mode in ("bilinear", "bicubic"):
        found = nn.interpolate(xnpy.asarray(pixels[None, None], device=device), size, mode=mode, antialias=True)
        assert_equal(found[0, 0], Image.fromarray(pixels).resize(size[::-1], Image.Resampling[mode.upper()]), 1e-6)


def test_nearest_follows_pytorchs_rounding_and_takes_any_dtype(compare):
    for old, new in ((14, 46), (26, 22)):
        compare("interpolate", [np.arange(old, dtype=np.uint8).reshape(1, 1, 1, old)], (2, new))


@pytest.mark.parametrize("dtype", [xnpy.float16, xnpy.bfloat16], ids=str)
def test_a_half_type_is_resized_in_float32_and_rounded_once(device, dtype):
    x = xnpy.randn((1, 2, 9, 11), seed=0, dtype=dtype, device=device)
    found, wide = (nn.interpolate(each, (14, 5), mode="bicubic") for each in (x, x.astype(xnpy.float32)))
    assert found.tolist() == wide.astype(dtype).tolist()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_named_and_uneven_padding(compare, device, torch):
    for taps, dilation, padding in itertools.product((3, 4), (1, 3), ("same", "valid")):
        compare("conv1d", [(2, 3, 12), (4, 3, taps), (4,)], padding=padding, dilation=dilation)
        compare("conv2d", [(3, 12, 11), (4, 3, taps, 2)], padding=padding, dilation=dilation)
    x, weight = (xnpy.randn(shape, seed=1, device=device) for shape in ((2, 3, 8, 9), (3, 3, 3, 3)))
    theirs, functional = [torch.from_numpy(each.numpy()) for each in (x, weight)], torch.nn.functional
    wanted = functional.conv2d(functional.pad(theirs[0], (2, 2, 0, 1)), theirs[1], stride=2)
    assert_equal(nn.Conv2d(weight, stride=2, padding=((0, 1), (2, 2)))(x), wanted.numpy(), 1e-5)
    wanted = functional.conv_transpose2d(*theirs, stride=2)[:, :, 1:, 2:-1]
    assert_equal(nn.conv_transpose2d(x, weight, stride=2, padding=((1, 0), (2, 1))), wanted.numpy(), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.interpolate(x), "one of size and scale_factor"),
        (lambda x: nn.interpolate(x, 3, mode="linear"), "1 more axes"),
        (lambda x: nn.interpolate(x, 3, align_corners=True), "a linear or cubic one"),
        (lambda x: nn.interpolate(x, (3, 0)), "size must be at least 1"),
        (lambda x: nn.interpolate(x, scale_factor=np.nan), "scale_factor"),
        (lambda x: nn.avg_pool2d(x, 2, padding=2, count_include_pad=False), "at most half"),
        (lambda x: nn.max_pool2d(x, 9, stride=2, ceil_mode=True), "no smaller than the window"),
        (lambda x: nn.max_pool1d(x, 2), "of rank 3"),
        (lambda x: nn.adaptive_avg_pool2d(x, (1, 2, 3)), "output_size"),
        (lambda x: nn.conv2d(x, x, padding="same", stride=2), "stride must be 1"),
        (lambda x: nn.conv2d(x, x, padding="full"), "padding"),
        (lambda x: nn.glu(x), "even length"),
        (lambda x: nn.prelu(x, x[0, 0, 0]), "weight must be of shape"),
        (lambda x: nn.pixel_shuffle(x, 2), "a multiple of 4"),
        (lambda x: nn.normalize(x, p=0), "above 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(xnpy.ArgumentError, match=message):
        call(xnpy.ones((1, 2, 4, 5)))


def ported(module, device, dtype=xnpy.float32):
    weights = {
        f"rnn.{name}": xnpy.asarray(value.numpy(), dtype=dtype, device=device)
        for name, value in module.state_dict().items()
    }
    return getattr(nn, type(module).__name__).load(weights, "rnn", batch_first=module.batch_first)


def leaves(value):
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, tuple) else [value]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "projected"])
def test_recurrent_layers(device, torch, kind):
    torch.manual_seed(0)
    for layers, both, first, batch in itertools.product((1, 2), (False, True), (False, True), ((), (3,))):
        options = {"num_layers": layers, "bidirectional": both, "batch_first": first, "bias": not (both and first)}
        module = (
            torch.nn.LSTM(5, 7, proj_size=4, **options)
            if kind == "projected"
            else getattr(torch.nn, kind)(5, 7, **options)
        )
        layer, ours, theirs = ported(module, device), None, None
        # The second call goes on from the state of the first.
        for x in torch.randn(2, *((*batch, 6) if first else (6, *batch)), 5):
            kept = None if ours is None else leaves(ours)[-1].tolist()
            given, (output, ours), (wanted, theirs) = (
                ours,
                layer(xnpy.asarray(x.numpy(), device=device), ours),
                module(x, theirs),
            )
            assert_equal([output, *leaves(ours)], [each.detach().numpy() for each in (wanted, *leaves(theirs))], 1e-5)
            assert given is None or leaves(given)[-1].tolist() == kept


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_long_sequences_give_the_same_bits_each_time_and_see_new_weights(device, torch, kind):
    torch.manual_seed(0)
    module, x = getattr(torch.nn, kind)(5, 8, bidirectional=True), torch.randn(100, 2, 5)
    layer, ours = ported(module, device), xnpy.asarray(x.numpy(), device=device)
    with ThreadPoolExecutor(3) as pool:
        outputs = [layer(ours)[0].tolist() for _ in range(3)] + list(
            pool.map(lambda _: layer(ours)[0].tolist(), range(9))
        )
    assert outputs == outputs[:1] * 12
    layer.cells[0].weight_hh[...] *= 2
    module.weight_hh_l0.data *= 2
    for batch in (2, 1):
        assert_equal(layer(ours[:, :batch])[0], module(x[:, :batch])[0].detach().numpy(), 1e-5)


def test_a_recurrent_layer_frees_its_buffers(tuned, torch):
    x, before = xnpy.ones((200, 2, 5), device=tuned), live_bytes(tuned)
    ported(torch.nn.LSTM(5, 8), tuned)(x)
    assert live_bytes(tuned) == before


def test_a_recurrent_layer_in_a_half_type(device, torch):
    torch.manual_seed(0)
    module, x = torch.nn.LSTM(16, 32, bidirectional=True), torch.randn(40, 2, 16)
    output, _ = ported(module, device, xnpy.float16)(xnpy.asarray(x.numpy(), dtype=xnpy.float16, device=device))
    assert output.dtype is xnpy.float16 and relative_error(output, module(x)[0]) < 3e-3


def test_a_recurrent_layer_names_what_is_wrong(torch):
    weights = {name: xnpy.asarray(value.numpy()) for name, value in torch.nn.LSTM(5, 6, 2).state_dict().items()}
    with pytest.raises(xnpy.ArgumentError, match=r"GRU: weight_hh_l0 must be of shape \(24, 8\)"):
        nn.GRU.load(weights, "")
    with pytest.raises(xnpy.ArgumentError, match="with 5 features"):
        nn.LSTM.load(weights, "")(xnpy.ones((2, 6)))
    with pytest.raises(xnpy.ArgumentError, match="a pair"):
        nn.LSTM.load(weights, "")(xnpy.ones((2, 5)), xnpy.ones((2, 6)))
    del weights["weight_ih_l1"]
    with pytest.raises(xnpy.MissingWeightError, match="with weight_ih_l1"):
        nn.LSTM.load(weights, "")


def test_they_compile(device, torch):
    lstm, gru = ported(torch.nn.LSTM(9, 4, bidirectional=True), device), ported(torch.nn.GRU(8, 4, 2), device)

    def function(x):
        y = nn.interpolate(nn.mish(nn.instance_norm(x)), (7, 9), mode="bicubic", antialias=True)
        pools = nn.avg_pool2d(y, 2, ceil_mode=True), nn.max_pool2d(y, 2, ceil_mode=True), nn.adaptive_max_pool2d(y, 4)
        others = (
            nn.one_hot(y.argmax(1), 4),
            nn.pixel_shuffle(nn.hardswish(y), 2),
            nn.interpolate(x, 5, mode="nearest-exact"),
        )
        return gru(lstm(nn.normalize(y[0]))[0]), pools, others, nn.conv2d(x, x[..., :2, :2], padding="same")

    first, second = (xnpy.randn((2, 4, 10, 6), seed=seed, device=device) for seed in (0, 1))
    assert_same(warmed(function, first)(second), function(second))
    assert_same(xnpy.capture(lambda x: function(x)[1:], first)(second), function(second)[1:])
