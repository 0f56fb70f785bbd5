"""Hand-written kernels that stand in for parts of a graph: Numba's for CPUs, Triton's for GPUs."""
