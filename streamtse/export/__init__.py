"""Exports a PyTorch model as a bundle, and checks the bundle against the model."""
