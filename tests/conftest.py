import os

import pytest

import xnpy


@pytest.fixture(autouse=True, scope="session")
def _own_options():
    """Some tests start pytest themselves, which must not inherit this run's options."""
    os.environ.pop("PYTEST_ADDOPTS", None)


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


@pytest.fixture(scope="session")
def hub():
    """Gives the folder of a model on the hub. Without the hub the test skips, but not in CI."""
    from parts.program import ExampleError, locate

    def fetch(name):
        try:
            return locate(name)
        except ExampleError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

    return fetch
