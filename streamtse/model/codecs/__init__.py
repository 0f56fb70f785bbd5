"""Codecs turn a model's latents into sound. `base` has their interface."""
