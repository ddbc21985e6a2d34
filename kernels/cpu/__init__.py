"""CPU kernels, compiled by Numba. Each takes (start, stop, scratch, ...) and does work items start to stop."""
