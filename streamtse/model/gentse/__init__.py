"""GenTSE, an offline model with a semantic and an acoustic language model."""
