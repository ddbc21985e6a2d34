"""Which GPUs count as usable, on made-up cards."""

import subprocess

import pytest

from xnpy.backends.cuda import CudaBackend, availability, compiler, driver


@pytest.fixture
def old_nvrtc(monkeypatch):
    monkeypatch.setattr(compiler, "architectures", lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])


@pytest.mark.parametrize(
    ("capability", "target"),
    [((8, 6), "sm_86"), ((8, 9), "sm_86"), ((12, 1), "sm_120"), ((9, 1), None), ((11, 0), None), ((7, 0), None)],
)
def test_a_card_gets_the_best_target_that_runs_on_it(old_nvrtc, capability, target):
    assert compiler.architecture_for(capability) == target


@pytest.mark.parametrize(
    ("capability", "visible", "answer"),
    [
        *(((9, 0), visible, True) for visible in (None, "0", "0,7", "GPU-ab", "MIG-1")),
        *(((9, 0), visible, False) for visible in ("", "-1", "1,0", "GPU-ff", "none")),
        ((13, 0), None, False),
        ((6, 1), None, False),
    ],
)
def test_availability_starts_neither_the_driver_nor_a_process(old_nvrtc, monkeypatch, capability, visible, answer):
    monkeypatch.setattr(driver, "require_installed", lambda: None)
    monkeypatch.setattr(driver.process, "started", False)
    monkeypatch.setattr(availability, "_installed_cards", lambda: {"GPU-abcd": capability})
    monkeypatch.delattr(driver, "start")
    monkeypatch.delattr(subprocess, "Popen")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert CudaBackend.is_available() is answer
