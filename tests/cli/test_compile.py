"""`xnpy compile` starts no work whose results it could not keep."""

import pytest
from support import python


@pytest.mark.parametrize("architecture", ["cpu", "sm_90"])
def test_a_cache_that_cannot_be_written_is_reported_before_any_compile(request, tmp_path, architecture):
    if architecture != "cpu":
        request.getfixturevalue("nvrtc")
    (tmp_path / "file").touch()
    code = "import logging, sys, xnpy.cli; logging.basicConfig(level=logging.INFO); sys.exit(xnpy.cli.main())"
    done = python("-c", code, "compile", architecture, XNPY_CACHE_DIR=tmp_path / "file/cache")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and f"{tmp_path / 'file/cache'} cannot be written" in line
