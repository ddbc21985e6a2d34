import re

import pytest
from support import ROOT

import xnpy
from xnpy import nn
from xnpy.core.rules import RULES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page) and page.name != "backends.md"], ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    """The guide to backends has a test of its own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "expected_failures.txt").touch()
    exec(compile("\n".join(blocks_of(page)), page, "exec"), {})


def test_code_blocks_for_a_gpu_run(cuda, torch):
    names = {"xnpy": xnpy, "torch": torch, "theirs": torch.ones(4, 4, device="cuda")}
    exec("\n".join(blocks_of(ROOT / "docs/embedding.md", "py")), names)
    assert names["y"].tolist() == [[4] * 4] * 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    text = page.read_text(encoding="utf-8")
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
    modules = {"xnpy": {*xnpy.__all__, "backends", "conformance", "plugin", "compile"}, "nn": nn.__all__}
    assert [name for module, name in re.findall(r"`(xnpy|nn)\.(\w+)", text) if name not in modules[module]] == []


def test_every_op_and_function_is_listed():
    def words(page):
        return set(re.findall(r"\w+", (ROOT / "docs" / page).read_text(encoding="utf-8")))

    assert set(RULES) <= words("ops.md")
    listed = words("ops.md") | words("tensors.md") | words("embedding.md")
    assert {
        name for name in (*xnpy.__all__, *nn.__all__) if name.islower() and not name.endswith(("_like", "__"))
    } - listed == set()
