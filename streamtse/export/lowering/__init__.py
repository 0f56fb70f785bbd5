"""Rewrites a copy of a model into the operators and number formats that suit a target."""
