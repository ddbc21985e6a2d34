"""The methods, einsum, split and pad, against NumPy."""

import numpy as np
import pytest
from compiled import assert_same, warmed
from drawn import array_of, assert_equal, scattered, shape_of, without_the_host

import xnpy

CALLS = [
    "x.reshape(-1, 3)", "x.reshape((4, 6))", "x.reshape(24)", "x.flatten()", "x.ravel()", "x.transpose()",
    "x.transpose(None)", "x.transpose(1, 0, 2)", "x.transpose([2, 0, 1])", "x.swapaxes(0, -1)", "x[:1].squeeze()",
    "x[None].squeeze(0)",
    "x.astype(xp.int32)", "x.clip(-1, 1)", "x.clip(max=0)", "x.sum()", "x.sum(1)", "x.sum(axis=(0, 2), keepdims=True)",
    "x.sum(dtype=xp.float64)", "x.prod(0)", "x.mean(-1)", "x.max()", "x.min(1, keepdims=True)", "x.argmax()",
    "x.argmin(1)", "(x > 0).any(0)", "(x > -9).all()", "x.var()", "x.std(1, ddof=1)", "x.cumsum()", "x.cumprod(1)",
    "xp.split(x, 2)", "xp.split(x, 2, axis=-1)", "xp.split(x, [1, 3], 2)", "xp.split(x, [-1, 9, 2], axis=1)",
    "xp.split(x, np.array([1]))", "xp.expand_dims(x, (0, -1))", "10000 ** (x / 8)",
    "xp.arange(0, -(2**63), -(2**63))",
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS)
def test_a_call_means_what_it_does_in_numpy(device, call):
    random = np.random.default_rng(0)
    array = array_of(random, (2, 3, 4), xnpy.float32)
    found = eval(call, {"x": scattered(random, array, device), "xp": xnpy, "np": np})
    assert_equal(found, eval(call, {"x": array, "xp": np, "np": np}), 1e-5)


def test_flatten_copies_and_ravel_does_not(device):
    x = xnpy.zeros((2, 2), device=device)
    x.flatten()[0], x.ravel()[1] = 1, 2
    assert x.tolist() == [[0, 2], [0, 0]]


@pytest.mark.parametrize("name", ["mean", "var", "std", "sum", "argmax", "transpose", "squeeze", "cumsum", "stack"])
def test_numpys_functions_take_a_tensor_as_its_array(device, name):
    array = np.arange(6).reshape(2, 3)
    found, wanted = getattr(np, name)(xnpy.asarray(array, device=device)), getattr(np, name)(array)
    assert type(found) is type(wanted) and np.array_equal(found, wanted)


def test_numpy_takes_sizes_from_the_layout(device):
    x = xnpy.ones((2, 3), device=device)
    assert xnpy.capture(lambda x: x * np.shape(x)[0] * np.ndim(x) * np.size(x, 1), x)(x).tolist() == [[12] * 3] * 2


@pytest.mark.parametrize("dtype", ["float16", np.float16])
def test_another_librarys_dtype_is_named_as_such(dtype):
    for op, call in (("astype", xnpy.ones(1).astype), ("convert", lambda dtype: xnpy.nn.convert([], dtype=dtype))):
        with pytest.raises(xnpy.DTypeError, match=f"{op}: dtype must be a DType such as"):
            call(dtype)


EQUATIONS = [
    "ij,jk->ik", "ij,jk", "bij,bjk->bik", "bhqd,bhkd->bhqk", "bqhd,bkhd->bhqk", "ii->i", "ii", "iij->ji", "ji", "ij->",
    "i,j->ij", "i,i->", "ij,ij->i", "ij,ij->ji", "...ij,...jk->...ik", "i...,i...", "a...b,b->...a", ",ij->ij", "Ab,bc",
    "ij,jk,kl->il", "ij,kl,jk,lm->mi", "i,i,i->i", "ab,cd,ef->fa", "abc,abd,bc->d", "ijk,ilm->", " i j , j -> i ",
]  # fmt: skip


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(device, equation):
    random = np.random.default_rng(0)
    for turn, dtype in enumerate((xnpy.float32, xnpy.float64, xnpy.int32) * 3):
        extents = {letter: random.choice([turn // 8 ^ 1, 2, 3, 4]) for letter in equation}
        arrays = []
        for term in equation.replace(" ", "").partition("->")[0].split(","):
            own = {letter: extents[letter] if random.random() < 0.85 else 1 for letter in term}
            arrays.append(
                array_of(random, [own[letter] for letter in term.replace("...", "." * random.integers(0, 3))], dtype)
            )
        tensors = [scattered(random, each, device) for each in arrays]
        found = without_the_host(device, lambda tensors=tensors: xnpy.einsum(equation, *tensors))
        assert_equal(found, np.einsum(equation, *arrays), 1e-3, about=[each.shape for each in arrays])


def test_einsum_picks_an_order_that_fits_in_memory(device):
    tall, wide = xnpy.ones((1 << 20, 2), device=device), xnpy.ones((2, 1 << 20), device=device)
    assert xnpy.einsum("ij,jk,kl->il", tall, wide, tall)[0].tolist() == [1 << 21] * 2


@pytest.mark.parametrize(
    "equation", ["ij,jk", "ij,ik->l", "ij,ik->jj", "i,ik", "ij", "i.j,ik", "ii,ik", "...,ij->ij", "i1,ik"]
)
def test_einsum_refuses_what_does_not_fit(equation):
    with pytest.raises(xnpy.ArgumentError, match="einsum"):
        xnpy.einsum(equation, xnpy.ones((2, 3)), xnpy.ones((2, 3)))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(device, mode):
    random = np.random.default_rng(0)
    for _ in range(40):
        array = array_of(random, shape_of(random, 1, 3, least=mode != "constant"), xnpy.int32)
        width, values = (
            random.integers(0, 7, [(), (1,), (2,), (array.ndim, 2)][random.integers(4)]).tolist() for _ in range(2)
        )
        options = {"constant_values": values} if mode == "constant" else {}
        found = xnpy.pad(scattered(random, array, device), width, mode, **options)
        assert_equal(found, np.pad(array, width, mode, **options), about=(array.shape, width))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: xnpy.pad(x, -1), "at least 0"),
        (lambda x: xnpy.pad(x, (1, 2, 3)), "a number, a pair, or 2 pairs"),
        (lambda x: xnpy.pad(x, 1, "mean"), "mode"),
        (lambda x: xnpy.pad(x[:0], 1, "edge"), "not empty"),
        (lambda x: xnpy.split(x, 2, axis=1), "a divisor"),
        (lambda x: xnpy.roll(x, (1, 2, 3), axis=(0, 1)), "shift"),
        (lambda x: xnpy.tensordot(x, x, axes=1), "equal lengths"),
        (lambda x: xnpy.vecdot(x, x[:, :1]), "one length"),
        (lambda x: xnpy.searchsorted(x, x), "x1 must be of shape"),
        (lambda x: x.swapaxes(0, 2), "swapaxes: axis"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(xnpy.ArgumentError, match=message):
        call(xnpy.ones((2, 3)))


def test_the_new_functions_compile(device):
    def function(x, n):
        q, k = xnpy.split(xnpy.pad(x, 1, "reflect"), 2, axis=-1)
        scores = xnpy.einsum("qd,kd->qk", xnpy.asinh(q), xnpy.roll(k, 1, axis=0)) + xnpy.where(n > 3, 0.0, -9.0).sum()
        angles = xnpy.atan2(x % 0.5, 10000 ** (x / 8)) * xnpy.hypot(x, 2.0) - xnpy.nextafter(x, 9.0)
        places = xnpy.searchsorted(xnpy.arange(4, device=x.device), (n << 2 ^ n) & 7)
        return (
            scores,
            angles,
            places,
            (x / 2).prod(1),
            x.cumprod(0),
            xnpy.diff(x).flatten(),
            n @ n.T,
            xnpy.pad(x, 9, "wrap"),
        )

    def arguments(seed):
        x = xnpy.randn((3, 70), seed=seed, device=device)
        return x, (x * 9).astype(xnpy.int32)

    assert_same(warmed(function, *arguments(0))(*arguments(1)), function(*arguments(1)))


@pytest.mark.parametrize("code", ["5 in x", "6 in x", "x[1] in x", "None in x", "x.T.nbytes", "f'{x.sum():7.2f}'"])
def test_python_asks_a_tensor_what_it_asks_an_array(device, code):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert eval(code, {"x": xnpy.asarray(values, device=device)}) == eval(code, {"x": values})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x.mean(dim=0)", r"Tensor\.mean\(\) got an unexpected keyword"),
        ("x.transpose(-1, -2)", "swapaxes exchanges two"),
        ("xnpy.exp(x.numpy())", "got numpy.ndarray"),
        ("xnpy.nn.embedding(x, x)", "embedding: ids must be"),
    ],
)
def test_another_librarys_habit_gets_an_error_that_names_the_call(code, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code, {"x": xnpy.ones((2, 3, 4)), "xnpy": xnpy})
