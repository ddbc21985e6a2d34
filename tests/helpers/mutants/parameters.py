"""Faults in overrides that accept float32 parameters beside half activations."""

import numpy as np

from mutants.making import Base, mutant
from xnpy import float32, plugin


def _mutant(op, cases, fault, changed):
    """The op, with `changed(values, dst's dtype)` in place of each float32 buffer."""

    @plugin.accepts(options=["float32_parameters"])
    def faulty(self, dst, *buffers, **options):
        if dst.dtype.is_half:
            buffers = [
                self.from_numpy(changed(x.array, dst.dtype)) if x is not None and x.dtype is float32 else x
                for x in buffers
            ]
        getattr(Base, op)(self, dst, *buffers, **options)

    faulty.__name__ = f"{op}_{fault}"
    mutant(f"{op}/{cases}")(faulty)


for _op in ("rms_norm", "layer_norm", "add_rms_norm", "rope", "rope_i", "rope_and_cache", "attention"):
    _mutant(_op, "bfloat16", "rounds_its_float32_parameters", plugin.cast)
_mutant("attention", "float16/2x4", "clamps_its_mask_to_float16", lambda x, _: np.where(np.isinf(x), x, x.clip(-65504)))
_mutant("attention", "bfloat16/2x4", "takes_the_lowest_mask_for_infinite", lambda x, _: np.where(x < -3e38, -np.inf, x))
