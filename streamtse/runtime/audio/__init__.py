"""Sample formats, channels, resampling and blending: what surrounds the model in a stream."""
