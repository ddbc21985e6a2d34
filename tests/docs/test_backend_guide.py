"""Follow docs/backends.md block by block, in an empty folder and a virtual environment of its own."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
from support import ROOT

from xnpy import Backend

pytestmark = pytest.mark.slow

GUIDE = (ROOT / "docs" / "backends.md").read_text(encoding="utf-8")
PROMISE = r"print\(.*\)  # (.*)"

# The tools come from the environment that runs the tests, so nothing is downloaded.
SHELL_PRELUDE = """
set -e
xnpy() { "$PYTHON" -m xnpy "$@"; }
mypy() { "$PYTHON" -m mypy "$@"; }
pip() { "$PYTHON" -m pip "$@" --no-index --no-deps --no-build-isolation; }
"""


def make_environment(folder):
    venv.create(folder, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (site_packages / "outer.pth").write_text("\n".join(os.path.abspath(path) for path in sys.path if path))
    return str(folder / "bin" / "python")


def output_of(command, folder, python):
    environment = {**os.environ, "PYTHON": python}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command[-1]}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="the guide's commands need bash")
def test_every_block_runs_and_prints_what_it_says(tmp_path):
    for tool in ("hatchling", "mypy", "pip"):
        pytest.importorskip(tool)
    python, project = make_environment(tmp_path / "environment"), tmp_path / "my-device"
    script, shell_output, backend = "", "", project / "src" / "xnpy_my_device" / "backend.py"
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE):
        assert language in ("sh", "python", "text")
        if language == "sh":
            folder = project if project.exists() else tmp_path
            shell_output += output_of(["bash", "-c", SHELL_PRELUDE + code], folder, python)
        elif code.startswith("# Add to MyDeviceBackend"):
            with backend.open("a", encoding="utf-8") as source:
                source.write("\n" + textwrap.indent(code, "    "))
        elif code.startswith("# Add to the imports"):
            backend.write_text(backend.read_text("utf-8").replace("\n__all__", f"{code}\n__all__", 1), "utf-8")
        elif language == "python":
            script += code
            if saved := re.match(r"# Save as (\S+):", code):
                (project / saved[1]).write_text(code, encoding="utf-8")
            # Each block meets the backend as the guide has left it so far.
            printed = output_of([python, "-c", script], project, python).splitlines()
            promised = re.findall(PROMISE, code)
            assert len(printed) == len(re.findall(PROMISE, script))
            assert printed[len(printed) - len(promised) :] == promised
    assert re.search(PROMISE, script)
    assert re.search(r"^run_program +own", shell_output, re.MULTILINE)
    assert re.search(r"^my-device +available", shell_output, re.MULTILINE)
    assert re.findall(r"^softmax +(\w+)", shell_output, re.MULTILINE) == ["composed", "own", "own"]
    assert "Success: no issues found" in shell_output


def test_the_table_of_members_is_the_protocol():
    section = GUIDE.partition(f"## The {len(Backend.__abstractmethods__)} members")[2].partition("\n## ")[0]
    table = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", table)) == Backend.__abstractmethods__
