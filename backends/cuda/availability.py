"""Whether there is a usable GPU, found without initialising the driver, which would spoil a later fork."""

import ctypes
import os
import sys
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Final

from xnpy.backends.cuda import compiler, driver

_NVML: Final = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"


def _installed_cards() -> dict[str, tuple[int, int]] | None:
    """Each GPU's compute capability by UUID, or None if the driver's management library cannot tell."""
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        cards, count, card, major, minor = {}, c_uint(), c_void_p(), c_int(), c_int()
        if nvml.nvmlDeviceGetCount_v2(byref(count)):
            return None
        for index in range(count.value):
            uuid = ctypes.create_string_buffer(96)
            # A card that this process may not open is hidden from CUDA too.
            if not (
                nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(card))
                or nvml.nvmlDeviceGetUUID(card, uuid, len(uuid))
                or nvml.nvmlDeviceGetCudaComputeCapability(card, byref(major), byref(minor))
            ):
                cards[uuid.value.decode()] = major.value, minor.value
        return cards
    finally:
        nvml.nvmlShutdown()


def _shows_any(uuids: list[str]) -> bool:
    """CUDA reads CUDA_VISIBLE_DEVICES up to the first entry that names no card."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first.isdecimal():
        return int(first) < len(uuids)
    return any(first.startswith("MIG-") or (first.startswith("GPU-") and uuid.startswith(first)) for uuid in uuids)


def has_usable_gpu() -> bool:
    driver.require_installed()
    cards = None if driver.process.started else _installed_cards()
    if cards is None:
        capabilities = list(map(driver.capability, range(driver.start())))
    else:
        capabilities = list(cards.values()) if _shows_any(list(cards)) else []
    return any(map(compiler.architecture_for, capabilities))
