"""Saving and loading checkpoints, and importing LauraTSE's."""
