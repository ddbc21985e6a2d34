import re

import pytest
from support import ROOT

import xnpy
from xnpy import nn
from xnpy.core.rules import RULES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/tensors.md", "docs/ops.md", "docs/devices.md", "docs/embedding.md"]
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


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
        name for name in (*xnpy.__all__, *nn.__all__) if name.islower() and not name.endswith("_like")
    } - listed == set()
