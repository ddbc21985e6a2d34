import graphlib

import grimp
import pytest


def test_no_modules_import_each_other_in_a_circle():
    """An import within a function counts too. The import linter would miss a circle through a package's __init__.py."""
    graph = grimp.build_graph("xnpy", "xnpy.kernels", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "xnpy.tensor.tensor" in imports["xnpy.tensor"]
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
