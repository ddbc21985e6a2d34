"""`xnpy bench`: what it covers and what it reports. No test depends on how long anything takes."""

import json
import sys
import types

import pytest
from support import output_of

import xnpy
from xnpy.backends.numpy import NumpyBackend
from xnpy.cli import bench_timing, main
from xnpy.cli.bench_report import Bench
from xnpy.cli.bench_timing import Timing
from xnpy.cli.bench_workloads import SIZE_STEP, workloads
from xnpy.core.rules import OPS
from xnpy.plugin import PRIMITIVE_UNARY_KINDS, UNARY_KINDS, accepts

NOT_COMPUTE = {"alloc_uninit", "slice", "from_numpy", "cst", "storage_len", "storage_is_empty"}


class Partial(NumpyBackend):
    dtypes = xnpy.Backend.dtypes
    unary_kinds = PRIMITIVE_UNARY_KINDS - {"erf"}
    quantized_formats = frozenset({"q8_0"})

    def quantize(self, dst, src, /, *, format, count):
        self.fill(dst, value=0, count=len(dst))

    @accepts(when=lambda rows: False)
    def softmax(self, dst, src, /, *, rows, cols):
        raise RuntimeError("never run")

    def rms_norm(self, dst, src, weight, /, *, rows, cols, eps):
        raise RuntimeError("not written yet")


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command with as few calls as it can make, and returns its status, its results by id and its table."""
    monkeypatch.setattr(bench_timing, "_BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(bench_timing, "_BATCHES", 1)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "partial_backend", types.SimpleNamespace(Partial=Partial))

    def run(*arguments):
        status = main(["bench", "--size", "1", "--json", str(tmp_path / "bench.json"), *arguments])
        results = json.loads((tmp_path / "bench.json").read_text())["results"]
        return status, {result["id"]: result for result in results}, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", "1"), ("float16", "12288"), ("bfloat16", "20000"), ("float64", "40000")]
)
def test_every_compute_op_is_timed(bench, dtype, size):
    status, results, table = bench("numpy", "--dtype", dtype, "--size", size)
    assert [result["detail"] for result in results.values() if result["outcome"] != "timed"] == []
    assert status == 0
    assert {result["op"] for result in results.values()} == OPS.keys() - NOT_COMPUTE
    assert {f"unary/{kind}" for kind in UNARY_KINDS} <= results.keys()
    assert all(f"\n{id} " in table for id in results)
    assert f"numpy, {dtype}, " in table


@pytest.mark.filterwarnings("error")
def test_each_row_says_whose_code_ran(bench):
    _, results, _ = bench("partial_backend:Partial")
    expected = {
        "gemm/matrix": "own", "softmax": "composed", "top_k": "host", "unary/exp": "own", "unary/silu": "composed",
        "quantize/q8_0": "own", "quantize/q4_0": "host", "dequantize/q8_0": "composed",
        "expert_gemm/vector": "host", "run_program/rows": "composed",
    }  # fmt: skip
    assert {id: results[id]["origin"] for id in expected if results[id]["outcome"] == "timed"} == expected


def test_a_keyword_keeps_the_yardsticks(bench):
    assert list(bench("numpy", "-k", "softmax")[1]) == ["copy", "softmax"]
    assert list(bench("numpy", "-k", "conv2d")[1]) == ["copy", "gemm/matrix", "conv2d"]


def test_each_keyword_adds_its_rows(bench):
    assert set(bench("numpy", "-k", "softmax", "-k", "rms*")[1]) == {"copy", "softmax", "rms_norm"}


def test_an_unsupported_op_is_shown_and_is_no_failure(bench):
    status, results, table = bench("partial_backend:Partial", "-k", "unary/erf")
    assert (status, results["unary/erf"]["outcome"], results["unary/erf"]["seconds"]) == (0, "unsupported", None)
    assert "unary/erf unsupported: unary: kind on numpy must be" in table


def test_an_op_that_raises_fails_alone(bench):
    status, results, table = bench("partial_backend:Partial", "-k", "_norm")
    assert (status, results["rms_norm"]["outcome"], results["layer_norm"]["outcome"]) == (1, "failed", "timed")
    assert "rms_norm failed: RuntimeError: not written yet" in table


def test_queued_work_is_waited_for_and_the_first_call_is_not_counted(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, queued=100.0)

    class Queued(NumpyBackend):
        def copy(self, dst, src, /, *, count):
            clock.queued += 0.001

        def synchronize(self):
            clock.now, clock.queued = clock.now + clock.queued, 0.0

    monkeypatch.setattr(bench_timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    copy = workloads(xnpy.float32, SIZE_STEP)[0]
    assert bench_timing.measure(Queued(), copy).seconds == pytest.approx(0.001)


def test_defaults_are_ranked_against_copy_or_gemm():
    known = {workload.id: workload for workload in workloads(xnpy.float32, SIZE_STEP)}
    assert known["softmax"].bytes == 2 * 4 * SIZE_STEP
    timings = [
        Timing(known["conv2d"], "composed", "timed", 3.0 * known["conv2d"].flops),
        Timing(known["softmax"], "composed", "timed", 4.0 * known["softmax"].bytes),
        Timing(known["fill"], "own", "timed", 9.0 * known["fill"].bytes),
    ]
    bench = Bench("device", xnpy.float32, SIZE_STEP, timings, copy_rate=1.0, gemm_rate=1.0)
    assert list(map(bench.slowdown, timings)) == [3.0, 4.0, 9.0]
    assert bench.share_of_copy(timings[1]) == 0.25
    assert bench.table().endswith("most to gain: softmax, conv2d.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["numpy", "-k", "sofmax"], "-k must be part of an op's name"),
        (["numpy", "--size", "0"], "--size must be"),
        (["numpy", "--json", "no/such/folder.json"], "a file in a folder that exists"),
        (["nowhere"], "there is no backend 'nowhere'"),
        (["partial_backend:Partial", "--dtype", "float16"], "--dtype on numpy must be float32,"),
    ],
)
def test_a_wrong_call_is_refused(bench, arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_command_line_imports_nothing_heavy():
    modules = output_of("import sys, xnpy.cli; print(*sys.modules)").split()
    assert "xnpy.cli.bench" in modules
    assert not {"llvmlite", "rich", "xnpy.conformance", "xnpy.cli.bench_workloads", "xnpy.cli.template"} & set(modules)


@pytest.mark.parametrize("command", [["bench", "--size", "1"], ["conformance"]])
def test_a_report_can_go_to_standard_output_alone(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([command[0], "numpy", *command[1:], "-k", "fill", "--json", "-"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["backend"] == "numpy" and "origin" in printed.err and not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["-", "report"])
def test_two_reports_cannot_share_a_place(name, capsys):
    assert main(["conformance", "--json", name, "--markdown", name]) == 2
    assert "a place of its own" in capsys.readouterr().err
