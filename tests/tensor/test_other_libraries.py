"""scikit-learn, SciPy and other libraries. The first two read a variable on import, so they get a process."""

import numpy as np
import pytest
import threadpoolctl
from drawn import assert_equal, without_the_host
from support import ROOT, output_of

import xnpy

CALLS = """
import sys
sys.path.append({helpers!r})
import numpy as np, sklearn, xnpy
from drawn import assert_equal, without_the_host
from scipy import cluster, integrate, special, stats
from sklearn import metrics, model_selection, naive_bayes, preprocessing

sklearn.set_config(array_api_dispatch=True)
random, device = np.random.default_rng(0), xnpy.backend({device!r})
arrays = random.random((30, 4)) + 0.1, random.random(30), random.integers(0, 3, 30)
calls = [
    lambda x, y, labels: preprocessing.StandardScaler().fit_transform(x),
    lambda x, y, labels: preprocessing.MinMaxScaler().fit_transform(x),
    lambda x, y, labels: preprocessing.LabelEncoder().fit_transform(labels * 5),
    lambda x, y, labels: metrics.pairwise.cosine_similarity(x),
    lambda x, y, labels: metrics.pairwise.rbf_kernel(x, x[:5]),
    lambda x, y, labels: metrics.r2_score(x, x * x, multioutput="raw_values"),
    lambda x, y, labels: model_selection.train_test_split(x, y, random_state=0),
    lambda x, y, labels: special.logsumexp(x, axis=1),
    lambda x, y, labels: special.softmax(x, axis=0),
    lambda x, y, labels: stats.skew(x),
    lambda x, y, labels: stats.zscore(x),
    lambda x, y, labels: integrate.cumulative_trapezoid(x),
    lambda x, y, labels: cluster.vq.whiten(x),
]
for number, call in enumerate(calls):
    tensors = [xnpy.asarray(each, device=device) for each in arrays]
    found = without_the_host(device, lambda: call(*tensors))
    assert_equal(found, call(*arrays), 1e-9, about=number)
    assert (found[0] if isinstance(found, list) else found).device is device
# SciPy itself takes most special functions through NumPy.
assert_equal(stats.entropy(tensors[0]), stats.entropy(arrays[0]), 1e-9)
print(len(calls))
"""


def test_scikit_learn_and_scipy_give_tensors_with_numpys_values(tuned):
    pytest.importorskip("sklearn")
    code = CALLS.format(helpers=str(ROOT / "tests/helpers"), device=tuned.name)
    assert output_of(code, SCIPY_ARRAY_API=1) == "13"


def test_einops(device):
    einops = pytest.importorskip("einops.array_api")
    array = np.random.default_rng(0).random((2, 4, 6), np.float32)

    def calls(x):
        packed, shapes = einops.pack([x, x[:, 0]], "b * w")
        reduced = [einops.reduce(x, "b (h 2) w -> w h", kind) for kind in ("max", "mean", "prod")]
        moved = einops.rearrange(x, "b h (w p) -> (b p) w h", p=3), einops.repeat(x, "b h w -> b (h 2) w 3")
        return [*reduced, *moved, packed, *einops.unpack(packed, shapes, "b * w")]

    assert_equal(without_the_host(device, lambda: calls(xnpy.asarray(array, device=device))), calls(array), 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda ours, theirs: xnpy.sum(theirs),
        lambda ours, theirs: xnpy.add(ours, theirs),
        lambda ours, theirs: xnpy.capture(lambda x: theirs, ours),
    ],
)
def test_an_error_tells_pytorchs_tensor_from_ours(call):
    with pytest.raises(TypeError, match=r"got torch\.Tensor"):
        call(xnpy.ones(2), pytest.importorskip("torch").ones(2))


def test_threadpoolctl_sees_and_limits_the_pool():
    cpu = xnpy.backend("cpu")
    before, (ours,) = cpu.threads, threadpoolctl.ThreadpoolController().select(user_api="xnpy").info()
    assert (ours["num_threads"], ours["version"]) == (before, xnpy.__version__)
    with threadpoolctl.threadpool_limits(3, user_api="xnpy"):
        assert cpu.threads == 3
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            assert cpu.threads == 3
    assert cpu.threads == before


def test_a_limit_holds_for_a_pool_that_is_first_used_within_it():
    code = """
        import threading, xnpy, threadpoolctl
        with threadpoolctl.threadpool_limits(1):
            xnpy.exp(xnpy.ones(1 << 22))
        print(threading.active_count(), xnpy.backend("cpu").threads)
    """
    assert output_of(code, XNPY_NUM_THREADS=2) == "1 2"
