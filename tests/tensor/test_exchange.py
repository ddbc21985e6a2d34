import gc
import operator
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import VIEWS, output_of, sample

import xnpy
from xnpy.tensor import dlpack


class OnlyDLPack:
    """Hides what the array is, and with `legacy` also that DLPack has versions."""

    def __init__(self, array, legacy=False, change=lambda managed: None):
        self.array, self.legacy, self.change = array, legacy, change
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        if self.legacy and "max_version" in options:
            raise TypeError
        capsule = self.array.__dlpack__(**options)
        self.change(dlpack.managed_tensor(capsule))
        return capsule


@pytest.mark.parametrize("dtype", xnpy.DType)
def test_numpy_shares_both_ways(dtype):
    for key in (*VIEWS, np.s_[::-1, ::-3]):
        array = sample(dtype).T.copy().T[key]
        is_numpys_own = hasattr(np, dtype.name)
        plain = [OnlyDLPack(array), OnlyDLPack(array, legacy=True), array.__dlpack__()] if is_numpys_own else []
        for x in map(xnpy.from_dlpack, [array, *plain]):
            exports = [lambda x: np.asarray(xnpy.from_dlpack(OnlyDLPack(x))), *[np.from_dlpack for _ in plain[:1]]]
            # Of the exports, only NumPy's own interface takes negative strides.
            for back in [np.asarray(x), *(export(x) for export in exports if key in VIEWS)]:
                assert_array_equal(back, array, strict=True)
                assert np.shares_memory(back, array) or not array.size


@pytest.mark.parametrize("dtype", xnpy.DType)
def test_pytorch_shares_both_ways(tuned, torch, dtype):
    for key in VIEWS:
        ours = xnpy.asarray(sample(dtype), device=tuned).T[key]
        theirs = torch.from_dlpack(ours)
        back = xnpy.from_dlpack(theirs)
        assert (theirs.dtype, theirs.tolist(), back.device) == (getattr(torch, dtype.name), ours.tolist(), tuned)
        back[...] = 1
        assert np.all(np.array(ours.tolist()) == 1) and torch.from_dlpack(back).tolist() == ours.tolist()


def test_byte_offset_and_null_strides_are_honoured():
    def shift(managed):
        managed.tensor.byte_offset, managed.tensor.shape[0], managed.tensor.strides = 12, 4, None

    assert xnpy.from_dlpack(OnlyDLPack(np.arange(10, dtype=np.float32), change=shift)).tolist() == [3, 4, 5, 6]


def test_a_negative_stride_that_wrapped_around_is_understood():
    def unsigned(managed):
        managed.tensor.strides[0] = (2**64 - 4) // 4

    assert xnpy.from_dlpack(OnlyDLPack(np.arange(3, dtype=np.float32)[::-1], change=unsigned)).tolist() == [2, 1, 0]


def test_read_only_memory_stays_read_only():
    frozen = np.frombuffer(bytes(16), np.float32)
    for x in (xnpy.from_dlpack(frozen), xnpy.from_dlpack(OnlyDLPack(frozen))):
        with pytest.raises(ValueError, match="writable"):
            x[1:] += 1
        assert not np.asarray(x).flags.writeable and not np.from_dlpack(x[1:]).flags.writeable
        with pytest.raises(BufferError, match="read-only"):
            x.__dlpack__()
    assert operator.iadd(xnpy.from_dlpack(frozen, copy=True), 1).tolist() == [1] * 4 and not frozen.any()


def test_memory_lives_exactly_as_long_as_its_last_user():
    cpu = xnpy.backend("cpu")
    gc.collect()
    before = cpu.memory_stats().live
    exported, unused = np.from_dlpack(xnpy.full(1000, 3.0)[1:]), xnpy.ones(1000).__dlpack__()
    xnpy.full(1000, 9.0)
    assert (exported == 3).all() and cpu.memory_stats().live == before + 2 * 4096
    del exported, unused
    assert cpu.memory_stats().live == before
    array = np.ones(3)
    alive, x = weakref.ref(array), xnpy.from_dlpack(OnlyDLPack(array))[1:]
    del array
    assert alive() is not None
    del x
    assert alive() is None


def test_an_exception_passes_a_dying_capsule_or_loan_unharmed():
    with pytest.raises(ZeroDivisionError):
        print(xnpy.ones(2).__dlpack__(), xnpy.from_dlpack(OnlyDLPack(np.ones(2))), 1 / 0)


def test_copies_are_made_only_on_request_or_of_necessity(device):
    x, shares = xnpy.ones(3, device=device), device.name == "cpu"
    for array in (np.array(x), np.from_dlpack(x, device="cpu", copy=True)):
        array[:] = 7
    assert x.tolist() == [1, 1, 1] and xnpy.from_dlpack(np.ones(2), device=device).device is device
    np.asarray(x)[0] = 5
    assert x[0].item() == (5 if shares else 1)
    assert hasattr(x, "__cuda_array_interface__") == device.name.startswith("cuda")
    if not shares:
        with pytest.raises(BufferError):
            np.from_dlpack(x, device="cpu", copy=False)
        with pytest.raises(BufferError, match="only by a copy"):
            xnpy.from_dlpack(np.ones(2), device=device, copy=False)
        with pytest.raises(ValueError, match="copy"):
            np.asarray(x, copy=False)


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        ([1.0], TypeError, "__dlpack__"),
        (np.ones(2, ">f4"), BufferError, "byte order"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), BufferError, "aligned"),
        (OnlyDLPack(np.ones(2, np.complex64)), BufferError, "type code 5"),
        (OnlyDLPack(np.ones(2), change=lambda managed: setattr(managed, "major", 2)), BufferError, r"DLPack 1\.x"),
    ],
)
def test_what_cannot_be_shared_is_refused(array, error, message):
    with pytest.raises(error, match=message) as caught:
        xnpy.from_dlpack(array)
    assert isinstance(caught.value, xnpy.XnpyError)


def test_a_capsule_is_consumed_once():
    capsule = np.ones(2).__dlpack__()
    xnpy.from_dlpack(capsule)
    with pytest.raises(BufferError, match="unused"):
        xnpy.from_dlpack(capsule)


def test_exit_is_quiet_with_shared_memory_alive():
    code = "import numpy, xnpy; x = xnpy.from_dlpack(numpy.from_dlpack(xnpy.ones(9)).__dlpack__()); print(len(x))"
    assert output_of(code) == "9"


def test_a_true_that_is_not_1_is_converted_or_refused(device):
    mask = np.array([255, 0, 2], np.uint8).view(bool)
    assert xnpy.sum(xnpy.asarray(mask, device=device)).item() == 2
    with pytest.raises(xnpy.ExchangeError, match="true as 1"):
        xnpy.from_dlpack(mask, device=device)


def test_a_flipped_view_is_exported_only_as_a_copy(tuned):
    x = xnpy.reshape(xnpy.arange(6.0, device=tuned), (2, 3))
    for flipped in (x[::-1], x[:, ::-2]):
        for options in ({}, {"copy": False}, {"max_version": (1, 0)}):
            with pytest.raises(xnpy.ExchangeError, match="negative strides"):
                flipped.__dlpack__(**options)
        assert xnpy.from_dlpack(flipped.__dlpack__(copy=True)).tolist() == np.asarray(flipped).tolist()
    assert xnpy.from_dlpack(x[:1][::-1].__dlpack__()).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("place", [(8, 0), (10, 0), (2, 99)])
def test_an_array_that_no_backend_can_share_is_copied_through_the_host(device, place):
    class Elsewhere:
        def __dlpack_device__(self):
            return place

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            assert (dl_device, stream) == ((1, 0), None)
            return np.arange(3.0).__dlpack__(max_version=max_version)

    x = xnpy.from_dlpack(Elsewhere(), device=device)
    assert x.device is device and x.tolist() == [0, 1, 2]
    for options in ({}, {"device": device, "copy": False}):
        with pytest.raises((xnpy.ExchangeError, xnpy.BackendUnavailableError)):
            xnpy.from_dlpack(Elsewhere(), **options)
