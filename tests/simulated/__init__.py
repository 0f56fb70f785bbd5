"""A GPU made of host memory, ONNX Runtime's CPU provider and Triton's interpreter."""
