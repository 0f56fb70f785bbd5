"""Extraction from a file, a pipe, or a folder or list of files."""
