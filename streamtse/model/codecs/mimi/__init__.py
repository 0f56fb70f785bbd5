"""Mimi, Kyutai's causal codec. `network.py` is Mimi itself, and `codec.py` fits it to a stream."""
