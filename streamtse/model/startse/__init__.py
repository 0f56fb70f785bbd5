"""StarTSE, the streaming model of the paper."""
