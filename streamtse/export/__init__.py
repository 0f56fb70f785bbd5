"""From the PyTorch model to a checked bundle."""
