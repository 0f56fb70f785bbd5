"""The GPU backends: engines, kernels or ONNX Runtime over one set of device buffers."""
