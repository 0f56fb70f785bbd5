"""A generative StarTSE that speaks through Mimi, from what the starter's filter has kept."""
