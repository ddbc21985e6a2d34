"""What the tests of `compile` share."""

import inspect
import re
import sys
import warnings

import numpy as np
import pytest

import xnpy


def replays(function):
    return sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) replayed", function.explain()))


def signatures(function):
    return int(re.search(r": ([\d,]+) signature", function.explain())[1].replace(",", ""))


def ramp(device, *shape, start=0):
    """Small whole numbers, on which fused and unfused arithmetic agree exactly."""
    values = (np.arange(int(np.prod(shape))) + start) % 11 - 3
    return xnpy.asarray(values.reshape(shape).astype(np.float32), device=device)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, xnpy.Tensor):
        assert (found.dtype, found.device, found.layout.strides) == (
            expected.dtype,
            expected.device,
            expected.layout.strides,
        )
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5, strict=True)
    elif isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    else:
        assert found == expected


def warmed(function, *args, **kwargs):
    """The function compiled, after its first replay."""
    fast = xnpy.compile(function)
    for _ in range(3):
        fast(*args, **kwargs)
    assert replays(fast) == 1, fast.explain()
    return fast


def follows(function, changes, *args):
    """After each change, the compiled function gives what the plain one does, and gets back to replaying."""
    fast = warmed(function, *args)
    for change in changes:
        before = function(*args).numpy()
        change()
        assert not np.array_equal(function(*args).numpy(), before)
        count = replays(fast)
        for _ in range(4):
            assert_same(fast(*args), function(*args))
        assert replays(fast) > count, fast.explain()


def refusal(work, *, says):
    """`work` gets exactly one warning, which names the line in the calling test that ends in `# here`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", xnpy.CompileWarning)
        work()
    (message,) = (str(each.message) for each in caught if each.category is xnpy.CompileWarning)
    code = sys._getframe(1).f_code
    lines, first = inspect.getsourcelines(code)
    (line,) = (first + i for i, text in enumerate(lines) if text.rstrip().endswith("# here"))
    assert f"{code.co_filename}:{line};" in message
    assert says in message


no_warnings = pytest.mark.filterwarnings("error::xnpy.CompileWarning")
