"""Builds TensorRT engines and Triton kernels for one GPU architecture."""
