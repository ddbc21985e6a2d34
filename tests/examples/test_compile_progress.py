"""A first run says in one line that it is compiling."""

import io
import logging
import sys
import textwrap

import pytest
from support import ROOT, python, run_on_checkout

from parts import compile_progress

NOTICE = "compiling kernels, which later runs will find in the cache"


def test_a_log_gets_one_line_from_a_cold_start_and_none_from_a_warm_one(tmp_path):
    code = """
        import sys, xnpy
        sys.path.append("examples")
        from parts import program
        program.run(lambda options: xnpy.exp(xnpy.ones(1, device="cpu")) * 2, program.parser_for(None, ""))
    """
    cold, warm = (python("-c", textwrap.dedent(code), cwd=ROOT, XNPY_CACHE_DIR=tmp_path) for _ in range(2))
    assert len(list(tmp_path.glob("cpu/*"))) > 1
    assert (cold.returncode, cold.stderr, warm.returncode, warm.stderr) == (0, f"{NOTICE}\n", 0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_stderr_may_be_closed_or_full(tmp_path, redirection):
    code = """
        import sys, xnpy
        sys.path.append("examples")
        from parts import program
        program.run(lambda options: print((xnpy.ones(1, device="cpu") * 2).tolist()), program.parser_for(None, ""))
    """
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-c", textwrap.dedent(code)]
    done = run_on_checkout(command, cwd=ROOT, XNPY_CACHE_DIR=tmp_path, PYTHONUNBUFFERED="")
    assert (done.returncode, done.stdout) == (0, "[2.0]\n")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("events", "screen"),
    [
        (["CPU", "CUDA", "CPU"], [f"{NOTICE}: 3", ""]),
        (["CPU", "CPU", "Once", "CUDA", " upon"], [f"{NOTICE}: 2", "Once upon"]),
        (["Once", "CUDA", "CUDA", " upon"], ["Once", f"{NOTICE}: 2", " upon"]),
        (["Once\n"], ["Once", ""]),
    ],
)
def test_on_a_terminal_the_line_counts_and_overwrites_none_of_the_programs_text(monkeypatch, caplog, events, screen):
    terminal = Terminal()
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setattr("sys.stderr", terminal)
    with caplog.at_level(logging.INFO, "xnpy.compile"), compile_progress.shown():
        for event in events:
            if event in ("CPU", "CUDA"):
                logging.getLogger("xnpy.compile").info("compiled the %s kernel", event)
            else:
                print(event, end="")
    assert [line.split("\r")[-1] for line in terminal.getvalue().split("\n")] == screen


def test_stdout_may_be_closed_beside_a_terminal(monkeypatch, caplog):
    monkeypatch.setattr("sys.stdout", None)
    monkeypatch.setattr("sys.stderr", Terminal())
    with caplog.at_level(logging.INFO, "xnpy.compile"), compile_progress.shown():
        print("lost")
