"""StarTSE in PyTorch: the one definition that trains, is exported and metrics the exports."""
