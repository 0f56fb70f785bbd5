"""Hand-written kernels that replace parts of a graph: in Numba for CPUs, and in Triton for GPUs."""
