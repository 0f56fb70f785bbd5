"""Backends allocate buffers, bind them and run named graphs. They know nothing of the model."""
