"""Making the GPU pass for an older card: kernels are compiled to that card's PTX, which the driver finishes."""

from xnpy.backends.cuda.device import open_device

SHARED_BYTES = {75: 64 << 10, 89: 99 << 10}


def pose_as(number):
    """Before any kernel is loaded."""
    device = open_device(0)
    device.capability, device.architecture = divmod(number, 10), f"compute_{number}"
    device.shared_memory, device.has_clusters, device.can_overlap = SHARED_BYTES[number], False, False
