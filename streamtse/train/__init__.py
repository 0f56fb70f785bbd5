"""Training a starter-type model from a folder of speech."""
