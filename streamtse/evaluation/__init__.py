"""Scoring bundles on two-speaker mixtures."""
