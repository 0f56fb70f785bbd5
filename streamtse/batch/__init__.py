"""Extracting from files: one, or a folder or list of them."""
