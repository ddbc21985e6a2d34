import contextlib
import math
import sys
import threading

import numpy as np
import pytest

import xnpy
from xnpy import nn
from xnpy.core import hooks

INF, NAN = math.inf, math.nan


@pytest.fixture
def tensor(device):
    return lambda values, dtype=xnpy.float32: xnpy.asarray(values, dtype=dtype, device=device)


@contextlib.contextmanager
def finding(pattern):
    with pytest.raises(xnpy.NonFiniteError, match=pattern) as caught, xnpy.check_finite():
        yield caught
    assert hooks.this_thread.hook is None


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_the_first_op_is_named_with_its_line(tensor):
    x, reached = tensor([4.0, 1.0, -1.0, -2.0]), []
    with finding("sqrt") as caught:
        reached.append(x * 2)
        reached.append(here()), reached.append(xnpy.sqrt(x))
    assert len(reached) == 2 and isinstance(caught.value, FloatingPointError)
    assert str(caught.value) == (
        f"check_finite: unary sqrt at {reached[1]} made NaN in 2 of the 4 values of its float32 result, first at [2]; "
        "its inputs were finite"
    )


@pytest.mark.parametrize("dtype", [xnpy.float16, xnpy.bfloat16, xnpy.float32, xnpy.float64], ids=str)
@pytest.mark.parametrize(
    ("values", "function", "pattern"),
    [
        ([1, 1000], xnpy.exp, "exp .* made infinity"),
        ([1, 0], xnpy.log, "log .* made infinity"),
        ([1, 0], lambda x: x / x, "div .* made NaN"),
        ([1, INF], lambda x: x - x, "sub .* made NaN .* lhs held infinity and rhs held infinity already"),
        ([1, NAN], lambda x: x + 1, "made NaN .* src held NaN already"),
        ([-INF, 1000], xnpy.exp, r"made infinity .* first at \[1\]; its inputs were finite"),
        ([[0, 1], [-INF, -INF]], nn.softmax, r"softmax .* made NaN in 2 .* first at \[1, 0\]"),
        ([[1, 2]], lambda x: nn.batch_norm(x, x[0], x[0] * -1), "batch_norm: .* made NaN"),
    ],
)
def test_what_is_found(tensor, dtype, values, function, pattern):
    x = tensor(values, dtype)
    with finding(pattern):
        function(x)


def test_overflow_in_a_product_or_a_cast(tensor):
    x = tensor([[300.0, 300.0]], xnpy.float16)
    with finding("linear: gemm .* made infinity"):
        nn.linear(x, x)
    with finding("astype: to_dtype .* made infinity .* float16"):
        xnpy.astype(tensor([1e5]), xnpy.float16)
    with finding("made NaN .* float8_e4m3fn"):
        xnpy.astype(tensor([INF]), xnpy.float8_e4m3fn)


def test_an_op_in_place_is_judged_by_what_it_read(tensor):
    x, masked = tensor([[1.0, 3e38], [2.0, 3.0]]), tensor([-INF, 1.0])
    with xnpy.check_finite():
        masked *= 2
        masked += masked
    with finding("infinity"):
        x[:, 1] += x[:, 1]
    with finding("inplace_unary recip .* infinity"):
        masked[1] = 0
        masked.device.inplace_unary(masked.storage, kind="recip", count=2)


def test_masks_and_moves_pass(tensor, device):
    scores, bad = xnpy.randn((2, 4, 4), seed=0, device=device), tensor([NAN, INF, 1.0])
    with xnpy.check_finite():
        mask = xnpy.triu(xnpy.full((4, 4), -INF, device=device), k=1)
        ways = [scores + mask, nn.apply_causality_mask(scores), xnpy.where(mask == 0, scores, -INF)]
        weights = [xnpy.exp(nn.log_softmax(xnpy.astype(each * 2, xnpy.float16))).numpy() for each in ways]
        assert (scores + -INF)[0, 0, 0].item() == xnpy.min(ways[0]).item() == -INF
        moved = xnpy.take(xnpy.concat([xnpy.astype(bad, xnpy.float16)[::-1]] * 2), tensor([0, 1, 2], xnpy.int64))
        assert xnpy.where(xnpy.isfinite(moved), moved, 0).tolist() == [1, 0, 0]
        assert (tensor([2**31 - 1], xnpy.int32) + 1).item() == -(2**31)
        assert xnpy.sum(xnpy.empty((0, 3), device=device), axis=1).shape == (0,)
    assert np.array_equal(weights[0], weights[1]) and np.array_equal(weights[0], weights[2])


def test_only_what_is_written_counts(tensor):
    x, ids = tensor([NAN, 3e38, INF, 1.0]), tensor([3], xnpy.int64)
    with xnpy.check_finite():
        x[1::2] *= 1
        xnpy.index_add(x, ids, tensor([1.0]), axis=0)
    with finding(r"index_add: scatter_strided .* made infinity in 1 of .* first at \[1\]"):
        xnpy.index_add(x, ids - 2, tensor([3e38]), axis=0)


def test_a_caches_tail_may_hold_anything(tensor, device):
    keys, values = (xnpy.full((2, 1, 4, 8), NAN, device=device) for _ in range(2))
    q, table = xnpy.ones((2, 1, 1, 8), device=device), xnpy.ones((4, 4), device=device)
    pos = tensor([0, 0], xnpy.int64)
    with xnpy.check_finite():
        rotated = nn.rope_and_cache(q, q, q, table, table, keys, values, pos=pos)
        assert nn.attention(rotated, keys, values, kv_len=pos + 1).tolist() == q.tolist()
    with finding("attention .* made NaN .* its inputs were finite"):
        nn.attention(q * 3e38, keys, values, kv_len=pos + 1)
    with finding("attention .* k held NaN and v held NaN already"):
        nn.attention(q, keys, values, kv_len=pos + 2)
    with finding("rope_and_cache .* made infinity"):
        nn.rope_and_cache(q, q * 3e38, q, table, table, keys, values, pos=1)


@pytest.mark.filterwarnings("ignore::xnpy.HostFallbackWarning")
def test_unused_slots_and_tokens_of_no_sequence_may_hold_anything(tensor, device):
    pages, tokens = xnpy.full((3, 16, 1, 8), NAN, device=device), xnpy.full((4, 1, 8), NAN, device=device)
    pages[1, :4], tokens[1:3] = 1.0, 1.0
    table, length, starts = (tensor(each, xnpy.int64) for each in ([[2, 1, -1]], [20], [1, 3]))
    huge = tokens * 3e38
    with xnpy.check_finite():
        assert nn.paged_attention(tokens, pages, pages, table, length, q_starts=starts, window=3).numpy().sum() == 16
        assert nn.packed_attention(tokens, tokens, tokens, starts).numpy().sum() == 16
    with finding("attention .* made NaN .* its inputs were finite"):
        nn.paged_attention(huge, pages, pages, table, length, q_starts=starts, window=3)
    with finding("attention .* k held NaN and v held NaN already"):
        nn.paged_attention(tokens, pages, pages, table, length, q_starts=starts, window=4)


def test_a_defaults_own_temporaries_are_not_judged():
    """The composed sigmoid and attention pass through infinities."""
    x = xnpy.asarray([-1000.0, 1000.0], device="numpy")
    q, no_key = xnpy.ones((1, 1, 2, 4), device="numpy"), xnpy.zeros((2, 2), dtype=xnpy.bool, device="numpy")
    with xnpy.check_finite():
        assert nn.sigmoid(x).tolist() == [0, 1] and not nn.attention(q, q, q, no_key).numpy().any()


def test_a_packed_weight_shows_where_it_is_used(tensor):
    weight, x = xnpy.quantize(tensor([[1e9] * 32]), "q8_0"), tensor([[1.0] * 32])
    with finding("linear: quantized_gemm q8_0 .* unless the packed weight"):
        nn.linear(x, weight)


def test_a_replay_names_the_line_that_was_recorded(tensor):
    lines = []
    replay = xnpy.capture(lambda x: lines.append(here()) or xnpy.log(x * 2) + 1, tensor([1.0]))
    with xnpy.check_finite():
        assert replay(tensor([0.5])).item() == 1
    with finding("log") as caught:
        replay(tensor([-1.0]))
    assert f" at {lines[0]} made" in str(caught.value)


def test_capturing_within_a_block_works_and_the_reverse_is_refused(tensor):
    def checked(x):
        with xnpy.check_finite():
            return x + 1

    with xnpy.check_finite():
        assert xnpy.capture(xnpy.sqrt, tensor([-1.0]))(tensor([4.0])).item() == 2
    with pytest.raises(xnpy.CaptureError, match="around the replay"):
        xnpy.capture(checked, tensor([1.0]))


def test_other_threads_are_not_checked(tensor):
    results = []
    with xnpy.check_finite():
        (thread := threading.Thread(target=lambda: results.append(xnpy.sqrt(tensor([-1.0])).item()))).start()
        thread.join()
    assert math.isnan(results[0])


def test_blocks_nest_and_may_end_in_any_order(tensor):
    first, second, x = xnpy.check_finite(), xnpy.check_finite(), tensor([-1.0])
    first.__enter__(), second.__enter__()
    with pytest.raises(xnpy.ArgumentError, match="open already"):
        second.__enter__()
    first.__exit__(None, None, None)
    with pytest.raises(xnpy.NonFiniteError):
        xnpy.sqrt(x)
    (thread := threading.Thread(target=second.__exit__, args=(None, None, None))).start()
    thread.join()
    assert math.isnan(xnpy.sqrt(x).item()) and hooks.this_thread.hook is None


def test_a_compiled_function_is_checked_op_by_op(tensor):
    """Fused, the square would stay in float32."""
    fast, x = xnpy.compile(lambda x: x * x / x), tensor([300.0], xnpy.float16)
    for _ in range(3):
        fast(x)
    with finding("binary mul .* made infinity"):
        fast(x)


def test_a_block_within_a_compiled_function_is_never_skipped(tensor):
    @xnpy.compile
    def checked(x):
        with xnpy.check_finite():
            return xnpy.sqrt(x)

    with pytest.warns(xnpy.CompileWarning):
        assert [checked(tensor([4.0])).item() for _ in range(4)] == [2] * 4
    with pytest.raises(xnpy.NonFiniteError):
        checked(tensor([-4.0]))
