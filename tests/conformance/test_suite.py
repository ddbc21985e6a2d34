"""Running the suite: outcomes, isolation and the command line."""

import json
import os
import re
import shlex
import sys

import pytest
from support import python

from xnpy import ArgumentError, BackendDefinitionError, FileFormatError, conformance
from xnpy.backends.numpy import NumpyBackend
from xnpy.cli import main
from xnpy.conformance import Outcome, run_case, select_cases

pytestmark = pytest.mark.slow

PLUGIN = """
import os, pathlib, signal, time
from xnpy import Backend, UnsupportedError
from xnpy.backends.numpy import NumpyBackend
from xnpy.plugin import accepts

class Small(NumpyBackend):
    dtypes = Backend.dtypes
    unary_kinds = NumpyBackend.unary_kinds - {"erf"}

    def copy(self, dst, src, *, count):
        print("what a backend prints must not garble the results", flush=True)
        super().copy(dst, src, count=count)
        if count == 33:
            dst.array[7] = 1000 if dst.dtype.is_float else not dst.array[7]

    def reduce_mean(self, dst, src, **sizes):
        self.to_numpy(src)
        super().reduce_mean(dst, src, **sizes)

    def transpose(self, *buffers, **sizes):
        raise UnsupportedError("not today")

class Choosy(NumpyBackend):
    step_kinds = frozenset({"exp"})

    @accepts(when=lambda rows: rows == 9)
    def softmax(self, dst, src, /, *, rows, cols):
        Backend.softmax(self, dst, src, rows=rows, cols=cols)

    def run_program(self, /, *buffers, plan):
        raise SystemError("never run")

class NoUnary(NumpyBackend):
    def unary(self, dst, src, /, **options):
        raise SystemError("not written yet")

class Fragile(NumpyBackend):
    _ruined = False

    def copy(self, dst, src, *, count):
        if count == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        if count == 65 and dst.dtype.name == "float32":
            time.sleep(600)
        if count == 65 and dst.dtype.name == "int64":
            self._ruined = True
        super().copy(dst, src, count=count)

    def to_numpy(self, src):
        if self._ruined:
            raise RuntimeError("the context is lost")
        return super().to_numpy(src)

class OneLife(Fragile):
    def __init__(self):
        pathlib.Path("started").touch(exist_ok=False)

class Alone(NumpyBackend):
    def __init__(self):
        pathlib.Path("in use").touch(exist_ok=False)

class Together(NumpyBackend):
    '''Its first fill waits for a second process to get there too.'''

    def fill(self, dst, **options):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        while len(list(pathlib.Path().glob("*.pid"))) < 2:
            time.sleep(0.01)
        super().fill(dst, **options)

class Stillborn(NumpyBackend):
    def __init__(self):
        os._exit(3)
"""
WRONG = "copy/float32/count=33"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A working folder with the module `faulty`."""
    (tmp_path / "faulty.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("faulty", None)


@pytest.fixture
def small(plugin):
    from faulty import Small

    return Small()


def case(id):
    return next(each for each in select_cases(id) if each.id == id)


def replay_of(text):
    """The arguments of the first replay command in `text`."""
    program, *arguments = shlex.split(text.partition("replay: ")[2].splitlines()[0])
    assert program == "xnpy"
    return arguments


# Outcomes


def test_only_what_a_backend_leaves_undeclared_is_unsupported(small):
    assert run_case(small, case("copy/float16/count=7")).outcome is Outcome.UNSUPPORTED
    assert run_case(small, case("unary/float32/erf,edges")).outcome is Outcome.UNSUPPORTED
    refused = run_case(small, case("transpose/float32/33x65,axes=0x1"))
    assert refused.outcome is Outcome.FAILED
    assert "not today" in refused.detail


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("dtypes", {"bool", "uint8", "int64", "float32"}),
        ("dtypes", frozenset()),
        ("unary_kinds", {"Exp"}),
        ("quantized_formats", {"q4"}),
        ("step_kinds", "load"),
    ],
)
def test_an_instance_s_wrong_declaration_is_an_error_and_skips_nothing(name, declared):
    backend = NumpyBackend()
    setattr(backend, name, declared)
    with pytest.raises(BackendDefinitionError, match=f"NumpyBackend.{name} must"):
        run_case(backend, case(WRONG))


def test_lack_of_memory_excuses_only_a_large_case():
    class Full(NumpyBackend):
        def alloc_uninit(self, dtype, *, count):
            raise MemoryError

    assert {run_case(Full(), each).outcome for each in select_cases(large=True) if each.large} == {Outcome.UNSUPPORTED}
    assert run_case(Full(), case(WRONG)).outcome is Outcome.FAILED


def test_a_seed_fixes_the_data_and_another_draws_other_data(small):
    first, again, other = (run_case(small, case(WRONG), seed=seed).detail for seed in (0, 0, 1))
    assert first == again != other


def test_a_case_leaves_the_backend_as_it_was():
    backend = NumpyBackend()
    for id in (WRONG, "gemm/float32/switch-goes-off-again"):
        assert run_case(backend, case(id)).outcome is Outcome.PASSED
    assert "to_numpy" not in vars(backend)
    assert not backend.reduced_precision_f32


def test_the_four_outcomes_stay_apart_in_every_report(plugin, capsys):
    (plugin / "known.txt").write_text("# a comment\n\ncopy/*int*/count=33  # an old fault\n")
    reports = ["--json", "out.json", "--markdown", "out.md"]
    assert main(["conformance", "faulty:Small", "-k", "/count=33", "--expected-failures", "known.txt", *reports]) == 1
    document, printed = json.loads((plugin / "out.json").read_text()), capsys.readouterr().out
    results = {result["id"]: result for result in document["results"]}
    assert list(results) == [each.id for each in select_cases("/count=33")]
    assert document["counts"] == {"passed": 4, "failed": 2, "unsupported": 22, "expected_failure": 2}
    assert (document["format"], document["backend"], document["passed"]) == (1, "faulty:Small", False)
    assert results["copy/int64/count=33"]["detail"] == "an old fault"
    assert results["copy/int32/count=33"]["outcome"] == "unsupported"
    assert (
        "| copy | own | 1F | 1X | - | - | - | - | - | 1X | - | - | - | - | - | 1F | - |"
        in (plugin / "out.md").read_text()
    )
    assert "copy own 1F 1X - - - - - 1X - - - - - 1F -" in " ".join(printed.split())
    assert "4 passed, 2 failed, 22 unsupported, 2 expected failures" in printed


def test_an_expected_failure_that_passes_is_a_failure_and_replays(plugin, capsys):
    (plugin / "known faults.txt").write_text(WRONG)
    assert main(["conformance", "numpy", "-k", WRONG, "--expected-failures", "known faults.txt"]) == 1
    printed = capsys.readouterr().out
    assert "passed, but" in printed
    assert main(replay_of(printed)) == 1


def test_a_pattern_holds_if_one_of_its_cases_fails_but_an_id_stays_strict(plugin):
    (plugin / "known.txt").write_text("copy/float32/count=*\ncopy/float32/count=7")
    report = conformance.run("faulty:Small", keyword="copy/float32/count=*", expected_failures="known.txt")
    assert {id: outcome for id, outcome in outcomes_of(report) if outcome is not Outcome.PASSED} == {
        "copy/float32/count=7": Outcome.FAILED,
        WRONG: Outcome.EXPECTED_FAILURE,
    }


def test_a_pattern_fails_once_if_all_its_cases_ran_and_none_failed(plugin, capsys):
    (plugin / "known.txt").write_text("copy/*/count=7")
    command = ["conformance", "faulty:Small", "--expected-failures", "known.txt", "-k"]
    assert main([*command, "copy/float32/count=7"]) == 0
    assert main([*command, "copy/*/count=7"]) == 1
    printed = capsys.readouterr().out
    assert "none of its cases failed" in printed and " 1 failed" in printed
    assert main(replay_of(printed)) == 1


def test_pytest_judges_a_pattern_at_its_last_case(plugin):
    (plugin / "known.txt").write_text("copy/float32/count=*")
    test = conformance.pytest_suite("numpy", expected_failures="known.txt")
    last, *others = select_cases("copy/float32/count=*")
    for each in others:
        test(each)
    with pytest.raises(pytest.fail.Exception, match="none of its cases failed") as failure:
        test(last)
    assert replay_of(str(failure.value))[2:] == ["-k", "copy/float32/count=*", "--expected-failures", "known.txt"]


@pytest.mark.parametrize("text", [b"copy/float33/*", b"\xff\xfe", None])
def test_a_stale_or_unreadable_list_of_expected_failures_is_refused(tmp_path, text):
    if text:
        (tmp_path / "known.txt").write_bytes(text)
    with pytest.raises(FileFormatError, match=r"known\.txt"):
        conformance.run("numpy", expected_failures=tmp_path / "known.txt")


def test_a_run_in_which_nothing_passed_is_not_a_pass(plugin, capsys):
    assert main(["conformance", "faulty:Small", "-k", "copy/float16"]) == 1
    assert "0 failed" in (printed := capsys.readouterr().out)
    assert "Nothing passed" in printed


def test_a_failure_explains_itself_and_replays(plugin, capsys):
    assert main(["conformance", "faulty:Small", "-k", "copy/float32/count", "--seed", "5"]) == 1
    failure = capsys.readouterr().out.partition("\n\n")[0]
    for part in (f"FAILED {WRONG}", "copy(float32[35]", "count=33)", "element 7: got 1000.0, expected", "tolerance"):
        assert part in failure
    assert main(replay_of(failure)) == 1
    assert capsys.readouterr().out.partition("\n\n")[0] == failure


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8", "int64"])
def test_a_failure_counts_the_elements_that_still_hold_the_poison(dtype):
    class StopsEarly(NumpyBackend):
        def copy(self, dst, src, /, *, count):
            super().copy(dst, src, count=count - 3)

    detail = run_case(StopsEarly(), case(f"copy/{dtype}/count=33")).detail
    assert detail.endswith("the poison is still in 3 of them, first in element 30")


def test_a_nan_that_the_backend_wrote_is_no_poison():
    class WritesNan(NumpyBackend):
        def copy(self, dst, src, /, *, count):
            self.fill(dst, value=float("nan"), count=count)

    detail = run_case(WritesNan(), case(WRONG)).detail
    assert "got nan" in detail and "the poison" not in detail


def test_failures_with_one_traceback_print_it_once(plugin, capsys):
    assert main(["conformance", "faulty:Small", "-k", "transpose/*/33x65,axes=0x1", "-k", "copy/*/count=33"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("Traceback") == 1
    assert re.search(r"the same error ended \d+ more, in transpose", printed)
    assert printed.count("FAILED copy/") == 4


def test_the_table_says_whose_code_runs(plugin):
    report = conformance.run("faulty:Small", keyword="/float32/3x1")
    ops = json.loads(report.to_json())["origins"]
    assert ops == report.origins
    wanted = {"reduce_sum": "own", "softmax": "composed", "cumulative_sum": "host", "reduce_mean": "host"}
    assert {op: ops[op] for op in wanted} == wanted
    assert {tuple(line.split()[:2]) for line in report.table().splitlines()} >= set(wanted.items())


def test_the_table_shows_an_override_that_few_calls_or_none_reach(plugin):
    more = ["softmax/float32/3x1", "run_program/float32/*softmax*", WRONG, "copy/float32/count=0"]
    report = conformance.run("faulty:Choosy", keyword="softmax/float32/9x7", more_keywords=more)
    assert report.passed
    assert set(report.origins.values()) == {"own"}
    reached = {each["id"]: each["reached_own"] for each in json.loads(report.to_json())["results"]}
    assert [reached[id] for id in ("softmax/float32/9x7", *more[:1], *more[2:])] == [True, False, True, None]
    for row in (r"softmax \| own 1/\d", r"run_program \| own 0/\d", r"copy \| own \|", "own 3/8 means"):
        assert re.search(row, report.to_markdown())


def test_a_failure_in_a_default_names_the_ops_that_it_called(plugin):
    detail = run_case("faulty:NoUnary", case("softmax/float32/9x7")).detail
    assert re.search(r"softmax went to its default, which called the backend's .*reduce.*unary\n", detail)
    assert "hooks.py" not in detail
    assert "its default" not in run_case("faulty:NoUnary", case("unary/float32/exp,edges")).detail


# Isolation


def test_a_crash_and_a_hang_name_their_cases_and_the_run_goes_on(plugin, capfd):
    report = conformance.run("faulty:Fragile", keyword="copy/float32/count", timeout=3)
    crash, hang = report.failures
    assert (crash.id, hang.id) == ("copy/float32/count=7", "copy/float32/count=65")
    assert "crashed: Killed" in crash.detail
    assert "hung" in hang.detail
    assert re.search(r'faulty.py", line \d+ in copy', capfd.readouterr().err)
    assert replay_of(report.explain(hang))[-2:] == ["--timeout", "3"]
    assert [result.outcome for result in report.results[-2:]] == [Outcome.PASSED] * 2


def test_a_backend_that_stops_working_is_restarted(plugin):
    report = conformance.run("faulty:Fragile", keyword="copy/int64/count")
    assert [failure.id for failure in report.failures] == ["copy/int64/count=7", "copy/int64/count=65"]
    assert "stopped working" in report.failures[1].detail


def test_an_op_is_given_up_after_three_crashes_that_were_not_expected(plugin):
    (plugin / "known.txt").write_text("copy/bool/count=7\ncopy/float64/count=7")
    report = conformance.run("faulty:Fragile", keyword="/count=7", expected_failures="known.txt")
    copies = [result for result in report.results if result.op == "copy"]
    assert copies[0].outcome is Outcome.EXPECTED_FAILURE
    assert ["crashed" in result.detail for result in copies[1:]] == [True] * 3 + [False] * 11
    assert all(result.outcome is Outcome.FAILED and "not run" in result.detail for result in copies[4:])
    assert report.results[-1].outcome is Outcome.PASSED


def test_results_survive_a_backend_that_cannot_start_again(plugin):
    report = conformance.run("faulty:OneLife", keyword="copy/float32/count")
    assert [result.outcome for result in report.results] == [Outcome.PASSED] * 2 + [Outcome.FAILED] * 5
    assert "crashed" in report.failures[0].detail
    assert "not run" in report.failures[1].detail


# Jobs and releases


def outcomes_of(report):
    return [(result.id, result.outcome) for result in report.results]


def test_jobs_run_at_once_and_the_report_keeps_its_order(plugin):
    seen = []
    report = conformance.run("faulty:Together", keyword="fill/", jobs=2, on_result=seen.append)
    assert outcomes_of(report) == [(each.id, Outcome.PASSED) for each in select_cases("fill/")]
    assert sorted(each.id for each in seen) == sorted(each.id for each in report.results)
    assert len(list(plugin.glob("*.pid"))) == 2


def test_jobs_blame_the_same_cases_for_crashes_and_hangs(plugin):
    (plugin / "known.txt").write_text("copy/*/count=7")
    options = {"keyword": "32/count=", "timeout": 5, "expected_failures": "known.txt", "release": "0.1"}
    report = conformance.run("faulty:Fragile", jobs=3, **options)
    assert {id: outcome for id, outcome in outcomes_of(report) if outcome is not Outcome.PASSED} == {
        **{f"copy/{dtype}/count=7": Outcome.EXPECTED_FAILURE for dtype in ("int32", "uint32", "float32")},
        "copy/float32/count=65": Outcome.FAILED,
    }


def test_a_device_that_serves_one_process_runs_every_case_there(plugin):
    report = conformance.run("faulty:Alone", keyword="fill/", jobs=3)
    assert outcomes_of(report) == [(each.id, Outcome.PASSED) for each in select_cases("fill/")]


def test_no_job_outlives_an_interrupted_run(plugin):
    def interrupt(result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        conformance.run("faulty:Together", keyword="fill/", jobs=2, on_result=interrupt)
    pids = [int(path.stem) for path in plugin.glob("*.pid")]
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_release_has_only_its_own_cases_and_the_reports_name_it(plugin, capsys):
    (plugin / "known.txt").write_text("sort/*  # an op of a later release")
    reports = ["--json", "out.json", "--markdown", "out.md", "--expected-failures", "known.txt"]
    assert main(["conformance", "numpy", "-k", "/count=33", "--release", "0.1.0", *reports]) == 0
    document = json.loads((plugin / "out.json").read_text())
    assert (document["release"], len(document["results"])) == ("0.1", 18)
    for text in (capsys.readouterr().out, (plugin / "out.md").read_text()):
        assert text.strip().endswith("with the cases of release 0.1")
    assert json.loads(conformance.run("numpy", keyword=WRONG).to_json())["release"] == "0.2"
    assert len(conformance.pytest_suite("numpy", release="0.1").pytestmark[0].args[1]) == 8595


# The command line and pytest


def test_a_pass_has_status_0_shows_progress_and_writes_through_a_link(tmp_path, capsys):
    (tmp_path / "link.json").symlink_to(tmp_path / "real.json")
    assert main(["conformance", "numpy", "-k", "fill/", "--json", str(tmp_path / "link.json")]) == 0
    total = len(select_cases("fill/"))
    assert f"{total}/{total} fill" in capsys.readouterr().err
    assert json.loads((tmp_path / "real.json").read_text())["counts"]["passed"] == total


def test_a_keyword_with_a_star_matches_whole_ids():
    assert {each.op for each in select_cases("gemm/*")} == {"gemm"}
    assert {each.op for each in select_cases("gemm/")} > {"gemm", "scaled_gemm"}
    assert select_cases("*copy/float32/count=6") == []


def test_each_keyword_adds_its_cases(capsys):
    assert main(["conformance", "numpy", "-k", WRONG, "-k", "fill/bool/*", "-k", WRONG, "--json", "-"]) == 0
    ids = [result["id"] for result in json.loads(capsys.readouterr().out)["results"]]
    assert ids == [*(each.id for each in select_cases("fill/bool/")), WRONG]


def test_list_prints_ids_and_runs_nothing(capsys):
    assert main(["conformance", "no-such-backend", "--list", "--large", "-k", "uint8/large-o"]) == 0
    assert capsys.readouterr().out == "index_select/uint8/large-offset\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-backend"], "no backend 'no-such-backend'"),
        (["faulty:Stillborn"], "exit status 3"),
        (["numpy", "-k", "no such case"], "keyword"),
        (["numpy", "--list", "-k", "no such case"], "keyword"),
        (["numpy", "-k", "sofmax", "-k", "fill/"], "sofmax"),
        (["numpy", "--release", "0.3"], "'0.1' or '0.2'"),
        (["numpy", "--list", "--release", "0.10"], "release"),
        (["numpy", "--release", "0.1", "-k", "sort/"], "of release 0.1"),
        (["numpy", "--jobs", "0"], "jobs"),
        (["faulty:Stillborn", "--jobs", "2"], "exit status 3"),
        (["numpy", "--seed", "-1"], "seed"),
        (["numpy", "--timeout", "nan"], "timeout"),
        (["numpy", "--json", "missing/out.json"], "folder"),
        (["numpy", "--expected-failures", "missing.txt"], "missing.txt"),
    ],
)
def test_a_wrong_call_has_status_2(plugin, capsys, arguments, message):
    assert main(["conformance", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_run_needs_a_name_that_another_process_can_load():
    with pytest.raises(ArgumentError, match="module:Class"):
        conformance.run(NumpyBackend())


def test_a_plugin_s_own_pytest_run_gets_the_whole_suite(plugin):
    (plugin / "known.txt").write_text("copy/*int*/count=33  # an old fault")
    (plugin / "test_plugin.py").write_text(
        "from xnpy.conformance import pytest_suite\n"
        "test_conformance = pytest_suite('faulty:Small', expected_failures='known.txt')\n"
    )
    selection = "conformance[copy/ and /count and (33] or 1025])"
    finished = python("-m", "pytest", "-q", "-k", selection, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert finished.returncode == 1, finished.stdout
    assert f"2 failed, 4 passed, 22 skipped, {len(select_cases()) - 30} deselected, 2 xfailed" in finished.stdout
    assert replay_of(finished.stdout)[:4] == ["conformance", "faulty:Small", "-k", "copy/bool/count=33"]
