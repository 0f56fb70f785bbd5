"""Fused GPU kernels for the SELM decode step, which is most of a chunk's launches."""
