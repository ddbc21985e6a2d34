"""Helpers that several test files use."""

import functools
import gc
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import xnpy

ROOT = Path(__file__).parents[2]
VIEWS = [np.s_[...], np.s_[1:, ::2], np.s_[1, 2, ...], np.s_[:0], np.s_[:, None, 1]]
"""Keys for views of a `sample`: whole, strided, of rank 0, empty, and with a new axis."""


def run_on_checkout(command, *, path=(), stdin=None, timeout=600, cwd=None, **environment):
    """Run a program whose Python imports from the folders in `path`, and then from the checkout."""
    # The caller's own PYTHONPATH stays, as xnpy's dependencies may be found through it.
    folders = filter(None, [*path, ROOT / "src", os.environ.get("PYTHONPATH")])
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    variables |= {name: str(value) for name, value in environment.items()}
    command = list(map(str, command))
    return subprocess.run(command, input=stdin, env=variables, cwd=cwd, capture_output=True, text=True, timeout=timeout)


def python(*arguments, **options):
    """Run Python on the checkout in a fresh process."""
    return run_on_checkout([sys.executable, *arguments], **options)


def output_of(code, *flags, **environment):
    """What a script prints. It must end well, and with nothing on stderr."""
    done = python(*flags, "-c", textwrap.dedent(code), **environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def package_with_dtypes(folder, **rows):
    """A folder for `path`, with a copy of xnpy whose DType has these rows too, ahead of the others."""
    shutil.copytree(ROOT / "src/xnpy", folder / "xnpy", ignore=shutil.ignore_patterns("__pycache__"))
    module = folder / "xnpy/core/dtypes.py"
    before, first_row, after = module.read_text(encoding="utf-8").partition("    bool = (")
    added = "".join(f"    {name} = {row}\n" for name, row in rows.items())
    module.write_text(before + added + first_row + after, encoding="utf-8")
    return folder


def live_bytes(backend):
    """Without garbage. Freeing that can drop more: in a finalizer, or when a GPU returns memory that was lent to it."""
    live = None
    while True:
        collected, earlier, live = gc.collect(), live, backend.memory_stats().live
        if not collected and live == earlier:
            return live


def sample(dtype):
    return (np.arange(12).reshape(3, 4) % 5).astype(dtype.numpy)


def wide(x):
    return xnpy.astype(x, xnpy.float64).numpy()


def relative_error(ours, theirs):
    ours, theirs = wide(ours) if isinstance(ours, xnpy.Tensor) else ours, theirs.detach().double().numpy()
    assert ours.shape == theirs.shape
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def randomise(torch, model, seed=0):
    """Give biases and gains random values too: at their initial 0 and 1, a mistake with them would not show."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if value.ndim == 1 and value.is_floating_point() and "inv_freq" not in name:
                value.add_(0.2 * torch.rand_like(value) - 0.1)
    return model.eval()


@functools.cache
def optional_cases():
    """The ids of the cases that are unsupported on a backend with only the 18 members."""
    from xnpy.conformance import select_cases

    members = ("lend", "borrow", "memory_stats")
    return {case.id for case in select_cases() if case.op in members or "/declared-" in case.id}


def kernel_cases(keyword=""):
    """The cases that a change of kernels concerns: not the stories, which make their calls again, nor the models."""
    from xnpy.conformance import select_cases

    return [case for case in select_cases(keyword) if case.op != "model" and not getattr(case, "about", None)]
