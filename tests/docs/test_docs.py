import importlib
import re
import sys

import pytest
import reference
from PIL import Image
from support import ROOT, python, run_on_checkout

import xnpy
from xnpy import nn
from xnpy.core.rules import OPS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks_of(page) and page.stem not in ("backends", "onnx")],
    ids=lambda page: page.name,
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    """The guides to backends and to ONNX have tests of their own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "expected_failures.txt").touch()
    exec(compile("\n".join(blocks_of(page)), page, "exec"), {})


def commands_of(page):
    return "".join(blocks_of(ROOT / "docs" / page, "sh")).splitlines()


def shell_output(command, folder, **variables):
    programs = {"python": sys.executable, "xnpy": f"{sys.executable} -m xnpy"}
    command = re.sub(r"\b(python|xnpy)\b", lambda found: programs[found[1]], command)
    done = run_on_checkout(["sh", "-c", command], cwd=folder, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", [line for line in commands_of("conformance.md") if "cuda" not in line])
def test_conformance_commands_pass(command, tmp_path):
    (tmp_path / "my_module.py").write_text("from xnpy.backends.numpy import NumpyBackend as MyBackend\n")
    assert " 0 failed" in shell_output(command, tmp_path)


@pytest.mark.parametrize("command", commands_of("examples.md"))
def test_example_commands_print_words(command, tmp_path, hub, request):
    program = re.search(r"examples/(\w+)", command)[1]
    hub(importlib.import_module(program.replace("tensor_parallel", "llama")).arguments().get_default("model"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    Image.new("RGB", (300, 200), "orange").save(tmp_path / "photo.jpg")
    if "speech.wav" in command:
        (tmp_path / "speech.wav").symlink_to(request.getfixturevalue("speech"))
    variables = request.getfixturevalue("mpi_variables") if "mpiexec" in command else {}
    assert len(re.findall(r"[a-z]{3,}", shell_output(command, tmp_path, **variables))) >= 3


@pytest.mark.slow
def test_the_onnx_guide_goes_from_pytorch_to_a_program_without_it(torch, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript", reason='exporting needs the "peers" extra')
    monkeypatch.chdir(tmp_path)
    export, *program = blocks_of(ROOT / "docs/onnx.md")
    exec(export, {})
    done = python("-c", "\n".join(["import sys; sys.modules['torch'] = None", *program]), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == blocks_of(ROOT / "docs/onnx.md", "text")[0]
    for command in commands_of("onnx.md"):
        assert "all on cpu" in shell_output(command, tmp_path)


def test_the_onnx_guide_lists_every_operator():
    from xnpy.onnx.table import OPERATORS

    assert set(OPERATORS) - set(re.findall(r"\w+", (ROOT / "docs/onnx.md").read_text(encoding="utf-8"))) == set()


def test_code_blocks_for_a_gpu_run(cuda, torch):
    names = {"xnpy": xnpy, "torch": torch, "theirs": torch.ones(4, 4, device="cuda")}
    exec("\n".join(blocks_of(ROOT / "docs/embedding.md", "py")), names)
    assert names["y"].tolist() == [[4] * 4] * 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    text = page.read_text(encoding="utf-8")
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
    modules = {"xnpy": {*xnpy.__all__, "backends", "conformance", "onnx", "plugin", "compile"}, "nn": nn.__all__}
    assert [name for module, name in re.findall(r"`(xnpy|nn)\.(\w+)", text) if name not in modules[module]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_exist(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(encoding="utf-8"), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_op_is_listed():
    assert set(OPS) <= set(re.findall(r"\w+", (ROOT / "docs/ops.md").read_text(encoding="utf-8")))


def test_the_reference_is_current_and_has_every_name():
    text = reference.PAGE.read_text(encoding="utf-8")
    assert text == reference.text(), "run python tests/helpers/reference.py"
    assert [name for name in (*xnpy.__all__, *nn.__all__) if f"`{name}`" not in text] == ["nn"]
