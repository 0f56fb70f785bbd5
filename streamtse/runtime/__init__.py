"""Runs bundles. Nothing here imports PyTorch or the exporter."""
