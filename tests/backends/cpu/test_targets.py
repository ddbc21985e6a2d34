"""Which processor kernels are built for, on this machine and on made-up ones that lack some of its instructions."""

import platform

import pytest
from support import output_of, python

from xnpy.backends.cpu import targets

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine().lower() not in ("x86_64", "amd64") or not targets.native().has("avx2"),
        reason="the made-up machines are this one with fewer of x86-64's instructions",
    ),
]

WITHOUT_AVX512, WITHOUT_AVX = ("avx512", "avx10"), ("avx", "fma", "f16c", "vaes", "vpclmulqdq")

MACHINE = """
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features.update({{name: False for name in features if name.startswith({hidden})}})
llvm.get_host_cpu_features = lambda: features
"""
COMMAND = """
import sys
from xnpy import cli, conformance, float32
from xnpy.cli import eager_programs
few = [case for op in ("softmax/float32", "rms_norm/float32") for case in conformance.select_cases(op)]
few = [case for case in few if case.op in ("softmax", "rms_norm")]
conformance.select_cases = lambda: few
clipping = eager_programs.eager_plans([float32])[:1]
eager_programs.eager_plans = lambda dtypes: clipping
eager_programs.run_biased_products = lambda backend: None
sys.exit(cli.main(sys.argv[1:]))
"""
PROGRAM = """
import logging, numpy as np, xnpy
compiles = []
logging.getLogger("xnpy.compile").setLevel(logging.INFO)
logging.getLogger("xnpy.compile").addFilter(compiles.append)
x = xnpy.asarray(np.zeros((400, 400), np.float32), device="cpu")
assert {check}
print(x.device.description.split(",")[0], len(compiles))
"""
SOFTMAX = "(xnpy.nn.softmax(x).numpy() == np.float32(1 / 400)).all()"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XNPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XNPY_NUM_THREADS", "1")
    monkeypatch.delenv("XNPY_CPU_TARGET", raising=False)
    return tmp_path / "cache"


def command(*arguments, hidden=(), **variables):
    """`xnpy`, with a conformance suite of a few cases, and `clip` as the only array function that is a program."""
    return python("-c", MACHINE.format(hidden=hidden) + COMMAND, *arguments, **variables)


def build(*names, **options):
    done = command("compile", "cpu", *(f"--target={name}" for name in names), **options)
    assert done.returncode == 0, done.stderr
    return [line.split()[-1] for line in done.stdout.splitlines()]


def start(hidden=(), check=SOFTMAX, **variables):
    """The target that a program gets, why, and how many kernels it compiles."""
    return output_of(MACHINE.format(hidden=hidden) + PROGRAM.format(check=check), **variables)


def test_one_image_starts_warm_on_every_machine(cache):
    names = ["generic", "x86-64-v3", "x86-64-v4"]
    assert build(*names, hidden=WITHOUT_AVX) == names
    files = sorted(cache.rglob("*"))
    for path in files:
        path.chmod(0o555)
    best = "x86-64-v4" if targets.native().has("avx512bw") else "x86-64-v3"
    for hidden, name in {(): best, WITHOUT_AVX512: "x86-64-v3", WITHOUT_AVX: "generic"}.items():
        assert (
            start(hidden, f"{SOFTMAX} and xnpy.clip(x, 1, 2).numpy().all()", XNPY_NUM_THREADS=2)
            == f"{name} (prebuilt in the kernel cache) 0"
        )
    assert sorted(cache.rglob("*")) == files
    assert f"available: {best} (prebuilt in the kernel cache)" in command("info").stdout


def test_stray_kernels_decide_nothing():
    assert start(XNPY_CPU_TARGET="generic") == "generic (set by XNPY_CPU_TARGET) 1"
    assert start().endswith("(native) 1")
    assert build(XNPY_CPU_TARGET="x86-64-v3") == ["x86-64-v3"]
    assert start() == "x86-64-v3 (prebuilt in the kernel cache) 0"
    assert start(XNPY_CPU_TARGET="native").endswith("(set by XNPY_CPU_TARGET) 0")


def test_a_kernel_that_the_prebuilt_target_lacks_is_compiled_for_it():
    build("generic")
    product = "(xnpy.exp(x) @ xnpy.exp(x)).numpy().min() == 400"
    assert [start(check=product) for _ in range(2)] == [f"generic (prebuilt in the kernel cache) {n}" for n in (2, 0)]


def test_a_plain_compile_builds_native_which_a_better_machine_can_use_too():
    build("generic")
    assert build(hidden=WITHOUT_AVX512) == [targets.native().cpu]
    assert start(WITHOUT_AVX512).endswith("(native) 0")
    assert start().startswith(targets.native().cpu) and start().endswith(" 0")
    assert start(WITHOUT_AVX) == "generic (prebuilt in the kernel cache) 0"


def test_a_target_that_cannot_run_here_is_built_and_passed_over():
    assert build(hidden=WITHOUT_AVX512, XNPY_CPU_TARGET="x86-64-v4") == ["x86-64-v4"]
    assert "(native)" in start(WITHOUT_AVX512)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("pentium9", "must be one of native, generic, x86-64-v2, x86-64-v3, x86-64-v4, haswell, got 'pentium9'"),
        ("x86-64-v4", "must be a target that this processor can run, got 'x86-64-v4', which needs avx512bw, avx512cd"),
    ],
)
def test_a_bad_target_is_refused_when_the_backend_starts(name, problem):
    done = python("-c", MACHINE.format(hidden=WITHOUT_AVX512) + "import xnpy; xnpy.ones(1)", XNPY_CPU_TARGET=name)
    assert done.returncode == 1 and "LLVM" not in done.stderr
    assert f"ArgumentError: environment: XNPY_CPU_TARGET {problem}" in done.stderr
    assert "BackendUnavailableError" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [(["cpu", "--target=pentium9"], "--target must be one of"), (["--target=generic"], "cpu if --target is given")],
)
def test_a_bad_call_of_compile_is_refused(arguments, problem):
    done = command("compile", *arguments)
    assert done.returncode == 2 and problem in done.stderr


def test_a_cache_that_keeps_nothing_is_reported_and_not_marked():
    done = command("compile", "cpu", "--target=generic", XNPY_CACHE_LIMIT_MB=0)
    assert done.returncode == 1 and "XNPY_CACHE_LIMIT_MB is too small" in done.stderr
    assert "(native)" in start()


@pytest.mark.parametrize("lost", [slice(1), slice(None)])
def test_a_target_that_has_lost_kernels_is_passed_over(cache, lost):
    build("generic")
    for path in list(cache.glob("cpu/*"))[lost]:
        path.unlink()
    assert "(native)" in start()
