"""Chooses each layer's number format, by measuring the model on calibration audio."""
