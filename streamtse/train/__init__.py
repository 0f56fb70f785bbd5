"""Training: speech, mixing, each model's objective, and the loop."""
