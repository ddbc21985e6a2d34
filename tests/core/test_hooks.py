"""A hook belongs to its thread, and a recording costs the other threads nothing."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import xnpy
from xnpy import nn
from xnpy.core import hooks


def test_a_hook_sees_only_its_own_threads_calls_and_ends_with_an_error(device):
    x, seen = xnpy.ones(2, device=device), []

    def note(call):
        seen.append(call.method.op.name)
        return call.run()

    def work():
        with ThreadPoolExecutor(1) as other:
            assert other.submit(lambda: (x * 3).tolist()).result() == [3, 3]
        x + x
        raise KeyError

    with pytest.raises(KeyError):
        hooks.with_hook(note, work)
    x * 2
    assert seen[:2] == ["alloc_uninit", "binary"] and "scale_add" not in seen


def functions_called_by(work):
    called = []
    work()
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        work()
    finally:
        sys.setprofile(None)
    return called


def test_ops_beside_a_paused_recording_take_their_usual_path(tuned):
    x, gain, own, meeting = *(xnpy.ones(8, device=tuned) for _ in range(3)), threading.Barrier(2, timeout=60)

    def paused(y):
        total = nn.rms_norm(x, gain) + y
        meeting.wait()
        meeting.wait()
        return total

    def work():
        own.__iadd__(nn.rms_norm(x + x, gain))

    alone = functions_called_by(work)
    with ThreadPoolExecutor(1) as other:
        capturing = other.submit(xnpy.capture, paused, x)
        meeting.wait()
        beside = functions_called_by(work)
        meeting.wait()
    assert beside == alone and capturing.result()(x).tolist() == pytest.approx([2] * 8, rel=1e-4)
