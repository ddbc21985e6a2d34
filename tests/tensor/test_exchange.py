import gc
import multiprocessing
import operator
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import output_of

import xnpy
from xnpy.tensor import dlpack

VIEWS = [np.s_[...], np.s_[1:, ::2], np.s_[1, 2, ...], np.s_[:0], np.s_[:, None, 1]]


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


def sample(dtype):
    return (np.arange(12).reshape(3, 4) % 5).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", xnpy.DType)
def test_numpy_shares_both_ways(dtype):
    for key in (*VIEWS, np.s_[::-1, ::-3]):
        array = sample(dtype).T.copy().T[key]
        plain = (
            [] if dtype is xnpy.bfloat16 else [OnlyDLPack(array), OnlyDLPack(array, legacy=True), array.__dlpack__()]
        )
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


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_pickle(device, protocol):
    for dtype in xnpy.DType:
        for key in VIEWS:
            back = pickle.loads(pickle.dumps(xnpy.asarray(sample(dtype), device=device).T[key], protocol))
            assert_array_equal(back.numpy(), sample(dtype).T[key], strict=True)
            assert back.device is device and not back.storage.readonly
    weights = xnpy.Weights({"q": xnpy.quantize(xnpy.randn((2, 32), device=device), "q4_0")}, {"a": 1})
    back = pickle.loads(pickle.dumps(weights, protocol))
    assert (back["q"].tobytes(), back["q"].shape, back.metadata) == (weights["q"].tobytes(), (2, 32), {"a": 1})


def test_protocol_5_carries_the_bytes_out_of_band_without_a_copy():
    x, buffers = xnpy.arange(100_000), []
    header = pickle.dumps(x, 5, buffer_callback=buffers.append)
    assert len(header) < 200 and np.shares_memory(np.asarray(buffers[0]), np.asarray(x))
    assert pickle.loads(header, buffers=[bytes(buffers[0])])[-1].item() == 99_999


def test_a_stored_pickle_still_opens():
    stored = b"\x80\x03cxnpy.tensor.pickling\nrebuild\n"
    stored += b"(C\x04\x80?\x00@Vbfloat16\nK\x02\x85Vcpu\nVxnpy.backends.cpu:CpuBackend\ntR."
    assert repr(pickle.loads(stored)) == "Tensor([1., 2.], dtype=bfloat16, device=cpu)"


def test_stored_pickles_of_the_other_values_still_open():
    packed = b"cxnpy.tensor.pickling\nrebuild\n(C\x12\x00@" + b"\x99" * 16
    packed += b"Vuint8\nK\x12\x85Vcpu\nVxnpy.backends.cpu:CpuBackend\ntR"
    weight = pickle.loads(b"\x80\x03cxnpy.tensor.quantized\nQuantizedTensor\n(" + packed + b"Vq4_0\ntR.")
    assert weight.dequantize().tolist() == [2] * 32
    assert pickle.loads(b"cbuiltins\ngetattr\n(cxnpy.core.dtypes\nDType\nVint32\ntR.") is xnpy.int32
    layout = pickle.loads(b"\x80\x03cxnpy.core.layout\nLayout\n(K\x02\x85K\x03\x85K\x01tR.")
    assert layout == xnpy.Layout((2,), (3,), 1)


def test_multiprocessing_carries_tensors():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(operator.neg, [xnpy.arange(3.0)]).tolist() == [0, -1, -2]


def test_the_repr_of_a_large_tensor_reads_back_only_its_corners(device, monkeypatch):
    x, read, to_numpy = xnpy.reshape(xnpy.arange(10**6, device=device), (2, -1)), [], device.to_numpy
    monkeypatch.setitem(vars(device), "to_numpy", lambda storage: read.append(storage.length) or to_numpy(storage))
    assert "".join(repr(x).split()) == (
        "Tensor([[0,1,2,...,499997,499998,499999],[500000,500001,500002,...,999997,999998,999999]],"
        f"shape=(2,500000),dtype=int64,device={device.name})"
    )
    assert read == [14]


def test_a_true_that_is_not_1_is_converted_or_refused(device):
    mask = np.array([255, 0, 2], np.uint8).view(bool)
    assert xnpy.sum(xnpy.asarray(mask, device=device)).item() == 2
    with pytest.raises(xnpy.ExchangeError, match="true as 1"):
        xnpy.from_dlpack(mask, device=device)
