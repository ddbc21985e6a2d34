import gc
import importlib.util
import os
import shutil
import subprocess

import pytest
from support import ROOT

import xnpy


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that downloads a model is slow."""
    for item in items:
        if {"hub", "published"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _own_options():
    """Some tests start pytest themselves, which must not inherit this run's options."""
    os.environ.pop("PYTEST_ADDOPTS", None)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Hundreds of tests collect garbage, and each would walk PyTorch's objects and every conformance case."""
    gc.collect()
    gc.freeze()


def backend_or_skip(name):
    try:
        return xnpy.backend(name)
    except xnpy.BackendUnavailableError as error:
        pytest.skip(str(error))


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["numpy", "cpu", CUDA], scope="session")
def device(request):
    return backend_or_skip(request.param)


@pytest.fixture(params=["cpu", CUDA], scope="session")
def tuned(request):
    return backend_or_skip(request.param)


@pytest.fixture(params=[CUDA], scope="session")
def cuda(request):
    return backend_or_skip(request.param)


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch", reason='comparing with PyTorch needs the "peers" extra')


@pytest.fixture(scope="session")
def transformers(torch):
    return pytest.importorskip("transformers", reason='comparing with transformers needs the "peers" extra')


def lacking(reason):
    """Skip, but not in CI, which installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def nvrtc():
    from xnpy.backends.cuda import compiler

    try:
        compiler.nvrtc_version()
    except xnpy.BackendUnavailableError as error:
        lacking(str(error))


@pytest.fixture(scope="session")
def hub():
    """Gives the folder of a model on the hub."""
    from parts.program import ExampleError, locate

    def fetch(name):
        try:
            return locate(name)
        except ExampleError as error:
            lacking(str(error))

    return fetch


@pytest.fixture(scope="session")
def published():
    """Gives the path of an ONNX file on the hub."""
    from exported_models import PUBLISHED

    def fetch(name):
        try:
            return PUBLISHED[name].download()
        except OSError as error:
            lacking(str(error))

    return fetch


@pytest.fixture
def opencl(monkeypatch):
    pytest.importorskip("pyopencl")
    monkeypatch.syspath_prepend(ROOT / "examples/opencl_backend/src")
    from xnpy_opencl import OpenClBackend

    if not OpenClBackend.is_available():
        pytest.skip("needs an OpenCL device")
    return OpenClBackend()


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    if not shutil.which("espeak-ng"):
        lacking("the test's speech comes from espeak-ng")
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    sentence = "The weather is very nice today, and we are going to the market."
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
    return path


@pytest.fixture(scope="session")
def mpi_variables():
    """Open MPI 4 and 5 may run as root and on too few cores, and keep to shared memory and the loopback."""
    if not (shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")):
        lacking("needs mpiexec and mpi4py")
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe", "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        "OMPI_MCA_oob_tcp_if_include": "lo", "PRTE_MCA_prte_if_include": "lo",
    }  # fmt: skip
