"""Making the GPU pass for another card: kernels are compiled to that card's PTX, which the driver finishes."""

from xnpy.backends.cuda import CudaBackend, compiler
from xnpy.backends.cuda.device import open_device


class Posing(CudaBackend):
    """It changes the device for the whole process, so it must be made before any kernel is loaded."""

    def __init__(self):
        device = open_device(0)
        device.capability, device.architecture = self.capability, "compute_{}{}".format(*self.ptx)
        device.shared_memory = self.shared_kib << 10
        device.has_clusters = device.can_overlap = self.capability >= (9, 0)

        def allow_shared_memory(function, size):
            # This GPU has more, and would not complain.
            assert size + device.kernel_attribute(function, "SHARED_SIZE_BYTES") <= device.shared_memory
            type(device).allow_shared_memory(device, function, size)

        device.allow_shared_memory = allow_shared_memory
        super().__init__()
        # cuDNN would run this GPU's own code, and leave some of xnpy's kernels unused.
        self.conv_algorithm = "own"

    @classmethod
    def runs_on(cls, cuda):
        device, (major, minor) = cuda._stream.device, compiler.nvrtc_version()
        return device.capability >= cls.ptx and device.driver_version >= 1000 * major + 10 * minor


class Sm75(Posing):
    capability, ptx, shared_kib = (7, 5), (7, 5), 64


class Sm86(Posing):
    capability, ptx, shared_kib = (8, 6), (8, 6), 99


class Sm89(Posing):
    capability, ptx, shared_kib = (8, 9), (8, 9), 99


class Sm120(Posing):
    """It has what sm_90 has but the warp-group products, and less shared memory."""

    capability, ptx, shared_kib = (12, 0), (9, 0), 99
