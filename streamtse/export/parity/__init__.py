"""Checks a bundle against PyTorch, stage by stage."""
