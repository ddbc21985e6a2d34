"""Making the GPU pass for an older card: kernels are compiled to that card's PTX, which the driver finishes."""

import pytest
from support import ROOT, output_of

from xnpy.backends.cuda import compiler
from xnpy.backends.cuda.device import open_device

SHARED_BYTES = {75: 64 << 10, 86: 99 << 10, 89: 99 << 10}


def pose_as(number):
    """Before any kernel is loaded."""
    device = open_device(0)
    device.capability, device.architecture = divmod(number, 10), f"compute_{number}"
    device.shared_memory, device.has_clusters, device.can_overlap = SHARED_BYTES[number], False, False


def can_pose_as(cuda, number):
    device, (major, minor) = cuda._stream.device, compiler.nvrtc_version()
    return device.capability >= divmod(number, 10) and device.driver_version >= 1000 * major + 10 * minor


def outcomes(cuda, number, *keywords):
    """Of those conformance cases, in a process of their own, as the text of a set."""
    if not can_pose_as(cuda, number):
        pytest.skip("this card or its driver cannot run that code")
    code = f"""
        import older_cards, support, xnpy
        from xnpy import conformance
        older_cards.pose_as({number})
        cuda = xnpy.backend("cuda")
        cuda.conv_algorithm = "own"
        cases = [case for keyword in {keywords} for case in support.kernel_cases(keyword)]
        print({{str(conformance.run_case(cuda, case).outcome) for case in cases}})
    """
    return output_of(code, cwd=ROOT / "tests/helpers")
