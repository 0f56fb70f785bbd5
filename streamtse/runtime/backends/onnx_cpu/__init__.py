"""The CPU backend: ONNX Runtime, with our fused kernels where a bundle has them."""
