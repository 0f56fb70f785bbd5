"""The CPU's fused SELM step. It is compiled where it runs, so it lives with the runtime."""

# Columns whose sums stay in registers. Constant matrices are stored as [tiles, rows, TILE].
TILE = 64
