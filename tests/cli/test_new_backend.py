"""`xnpy new-backend`: the package that it writes, and the names that it refuses."""

import ast
import inspect
import json
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest
from support import python

import xnpy
from xnpy.backends import numpy as numpy_backend
from xnpy.cli import main
from xnpy.conformance.releases import RELEASES

pytestmark = pytest.mark.slow

NAME = "My-device2"
PACKAGE = "xnpy_my_device2"


def run_module(*arguments, cwd, path=()):
    done = python("-m", *arguments, cwd=cwd, path=path)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    run_module("xnpy", "new-backend", NAME, cwd=folder)
    return folder / NAME


@pytest.fixture(scope="module")
def installed(project, tmp_path_factory):
    pytest.importorskip("hatchling")
    pytest.importorskip("pip")
    folder = tmp_path_factory.mktemp("site")
    run_module("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-t", folder, ".", cwd=project)
    return folder


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("selection", [("--release", "0.1"), ("-k", "model/float32")])
def test_the_installed_package_conforms(project, installed, tmp_path, selection):
    """The numpy backend runs the whole suite, and a test below holds this one to the same code and declarations."""
    options = *selection, "--expected-failures", project / "expected_failures.txt", "--json", "report.json"
    run_module("xnpy", "conformance", NAME, *options, cwd=tmp_path, path=[installed])
    counts = json.loads((tmp_path / "report.json").read_text())["counts"]
    assert [outcome for outcome, count in counts.items() if count] == ["passed"]
    assert (installed / PACKAGE / "py.typed").exists()


def test_its_own_tests_pass(project, installed):
    output = run_module("pytest", "-v", "-k", "test_backend or softmax/float32", cwd=project, path=[installed])
    assert "test_the_name_finds_the_backend PASSED" in output
    assert "test_conformance[softmax/float32" in output
    assert f'release="{RELEASES[-1]}"' in (project / "tests/test_conformance.py").read_text()


def test_it_passes_strict_mypy(project):
    pytest.importorskip("mypy")
    assert "no issues found in 4 source files" in run_module("mypy", "--strict", cwd=project)


@pytest.mark.parametrize("name", ["a", NAME, "xnpy-tpu", "json", "Long_" + "x" * 27])
def test_it_passes_ruff_whatever_its_name(name, empty_folder):
    pytest.importorskip("ruff")
    assert main(["new-backend", name]) == 0
    run_module("ruff", "check", cwd=name)
    run_module("ruff", "format", "--diff", cwd=name)
    settings = tomllib.loads(Path(name, "pyproject.toml").read_text())
    package = settings["project"]["entry-points"]["xnpy.backends"][name].partition(":")[0]
    assert package not in sys.stdlib_module_names
    assert Path(name, "src", package, "__init__.py").exists()
    assert os.listdir() == [name]


def test_it_imports_public_modules_only(project):
    nodes = [node for path in project.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in modules if name.split(".")[0] == "xnpy"} == {"xnpy", "xnpy.plugin", "xnpy.conformance"}


def test_it_is_formatted_for_a_name_of_every_length(empty_folder):
    pytest.importorskip("ruff")
    assert [main(["new-backend", "x" * length]) for length in range(1, 33)] == [0] * 32
    run_module("ruff", "check", cwd=empty_folder)
    run_module("ruff", "format", "--diff", cwd=empty_folder)


def code_of(source):
    """A backend's module without its comments, formatting, first docstring, imports and declarations."""
    module = ast.parse(source)
    module.body = [node for node in module.body[1:] if not isinstance(node, ast.Import | ast.ImportFrom)]
    backend = module.body[-1]
    backend.body = [node for node in backend.body if not isinstance(node, ast.Assign)]
    return ast.unparse(module).splitlines()


def test_its_backend_is_the_numpy_backend_under_another_name(project):
    generated = (project / "src" / PACKAGE / "backend.py").read_text()
    renamed = inspect.getsource(numpy_backend).replace("Numpy", "MyDevice2").replace('"numpy"', f'"{NAME}"')
    assert code_of(generated) == code_of(re.sub(r"\bhost\.(?=\w)", "", renamed))


def test_it_spells_out_its_dtypes_and_kinds(project):
    backend = ast.parse((project / "src" / PACKAGE / "backend.py").read_text()).body[-1]
    assigned = [node for node in backend.body if isinstance(node, ast.Assign)]
    spelt = {node.targets[0].id: set(map(ast.unparse, node.value.args[0].elts)) for node in assigned}
    assert spelt == {
        "dtypes": {f"DType.{dtype}" for dtype in numpy_backend.NumpyBackend.dtypes},
        "unary_kinds": set(map(repr, numpy_backend.NumpyBackend.unary_kinds)),
    }


def test_each_member_to_replace_has_a_note(project):
    paragraphs = (project / "src" / PACKAGE / "backend.py").read_text().split("\n\n")
    noted = [paragraph for paragraph in paragraphs if paragraph.startswith("    # TODO: ")]
    members = {"__init__", *xnpy.Backend.__abstractmethods__}
    assert {member for member in members if any(f"def {member}(" in paragraph for paragraph in noted)} == members


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((name, "letters and digits") for name in ("", "2fast", "a b", "a/b", "..", "a.b", "a:1", "a-", "é", "a\n")),
        *((name, "keyword") for name in ("class", "None", "Import")),
        *((name, "built-in") for name in ("cpu", "CUDA", "numpy", "auto")),
        ("x" * 33, "at most 32"),
    ],
)
def test_a_bad_name_is_refused(name, reason, empty_folder, capsys):
    assert main(["new-backend", name]) == 2
    assert reason in capsys.readouterr().err
    assert os.listdir() == []


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_what_exists_is_left_alone(make, empty_folder, capsys):
    make(empty_folder / "taken")
    assert main(["new-backend", "taken"]) == 2
    assert "taken exists already" in capsys.readouterr().err
    assert list(empty_folder.rglob("*")) == [empty_folder / "taken"]


def test_a_failed_write_leaves_nothing(empty_folder, monkeypatch, capsys):
    write_text = Path.write_text

    def fill_the_disk(path, text, **options):
        if path.name == "backend.py":
            raise OSError("No space left on device")
        return write_text(path, text, **options)

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert main(["new-backend", "device"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert os.listdir() == []


def test_a_folder_that_cannot_be_written_is_reported_by_the_name_given(empty_folder, monkeypatch, capsys):
    def refuse(path, **options):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert main(["new-backend", "device"]) == 2
    assert capsys.readouterr().err == "xnpy: new-backend: cannot make device: Permission denied\n"
