"""LauraTSE, StarTSE's offline parent."""
