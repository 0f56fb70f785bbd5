"""The speed benchmarks, their PyTorch baselines, and the demo."""
