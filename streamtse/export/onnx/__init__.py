"""From a model's steps to ONNX graphs, their shared weights and the manifest's interface."""
