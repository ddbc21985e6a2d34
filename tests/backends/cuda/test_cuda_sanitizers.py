"""compute-sanitizer on conformance cases that reach every kernel, with the pool off so that it sees each buffer."""

import math
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import other_cards
import pytest
from support import ROOT, kernel_cases, run_on_checkout

from xnpy import conformance
from xnpy.backends.cuda import CudaBackend
from xnpy.backends.cuda.generated import program_templates
from xnpy.backends.cuda.launch import templates
from xnpy.backends.cuda.stream import Stream

RUN_CASES = """
import sys, xnpy
from xnpy import conformance
from xnpy.backends.cuda import cublas, cublas_lt
# Without guard zones each buffer ends where its allocation does.
conformance.operands.GUARD = conformance.operands.SPARE = 0
wanted, cuda = set(sys.stdin.read().split()), xnpy.backend(sys.argv[2])
skipped_products, outcomes = [], {}
if sys.argv[1] == "racecheck":
    # On Hopper, cuBLAS's own kernels for narrow dtypes crash under this tool.
    # Ours around them still run, and memcheck sees their results.
    gemm, skip = cublas.Cublas.gemm, lambda *arguments: skipped_products.append(arguments)
    cublas.Cublas.gemm = lambda *given: (skip if given[1].operands.is_half else gemm)(*given)
    cublas_lt.Product.run = skip
for case in conformance.select_cases():
    if case.id in wanted:
        skipped_products.clear()
        result = conformance.run_case(cuda, case)
        if not skipped_products:
            outcomes["passed" if result.outcome == "passed" else case.id] = None
# After a crash every case fails, and the first names the cause.
print("outcomes:", [*outcomes][:4], flush=True)
cuda.synchronize()
"""


def size_of(case):
    return sum(getattr(each, "count", 0) for each in case.arguments) if hasattr(case, "arguments") else math.inf


def covering_cases(monkeypatch):
    """The smallest case to reach each template instance, and each shape of block of each template."""
    backend, launch, reached, chosen = CudaBackend(), Stream.launch, set(), []
    backend.conv_algorithm = "own"

    def watched(stream, function, arguments, grid):
        name = function.kernel.instance.partition("<")[0]
        reached.update({(name, function.kernel), (name, grid[0] > 1, *grid[1:])})
        launch(stream, function, arguments, grid)

    monkeypatch.setattr(Stream, "launch", watched)
    for case in sorted(kernel_cases(), key=size_of):
        before = len(reached)
        conformance.run_case(backend, case)
        chosen += [case.id] * (len(reached) > before)
    launched = {key[0] for key in reached}
    missing = {each.name for each in (*templates, *program_templates)} - launched
    if backend._stream.device.capability == (9, 0):
        # Only a profile launches the first, and the other two are for other cards. Those have fewer kernels.
        assert missing == {"hold_stream", "attend_tiles", "experts_by_warps"}
    return chosen


def test_memcheck_and_racecheck_are_clean(cuda, monkeypatch):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer comes with the CUDA toolkit")
    ids, shards = covering_cases(monkeypatch), max(os.cpu_count() // 3, 1)
    ours = "|".join(template.name for template in (*templates, *program_templates))
    settings = {"path": [ROOT / "tests/helpers"], "timeout": None, "XNPY_CUDA_POOL": 0, "XNPY_CUDNN": 0}

    def check(tool, chosen, backend):
        options = ["--tool", tool, "--error-exitcode", "9", "--kernel-name", f"regex=^_Z[0-9]+({ours})I"]
        # Running out of memory is one of the cases.
        options += ["--report-api-errors", "no"] * (tool == "memcheck")
        command = ["compute-sanitizer", *options, sys.executable, "-c", RUN_CASES, tool, backend]
        return run_on_checkout(command, stdin="\n".join(chosen), **settings)

    batches = [(ids[shard::shards], "cuda") for shard in range(shards)]
    if other_cards.Sm89.runs_on(cuda):
        with_other_kernels = "attention/bfloat16", "extended_attention/bfloat16", "expert_gemm/bfloat16"
        batches.append(([id for id in ids if id.startswith(with_other_kernels)], "other_cards:Sm89"))
    jobs = [(tool, *batch) for tool in ("memcheck", "racecheck") for batch in batches]
    with ThreadPoolExecutor(len(jobs)) as pool:
        for done in pool.map(lambda job: check(*job), jobs):
            print(len(ids), "cases:", *done.stdout.splitlines()[-1:])
            assert done.returncode == 0 and "outcomes: ['passed']" in done.stdout, (
                done.stdout[:3000] + done.stderr[:1000]
            )
            assert "ERROR SUMMARY: 0 errors" in done.stdout or "SUMMARY: 0 hazards" in done.stdout
