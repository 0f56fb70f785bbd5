"""Attention masks, positions and KV caches, for whole sequences and for streams."""
