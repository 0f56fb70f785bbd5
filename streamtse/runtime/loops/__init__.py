"""The loops that drive a bundle's graphs, on any backend."""
