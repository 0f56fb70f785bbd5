"""The CPU's fused kernels. They are compiled where they run, so they live with the runtime.

This module holds the formats that the exporter and the kernels agree on, and needs no Numba.
"""

# The version of fused.bin's layout. Raise it with any change to what the kernels expect there.
FUSED_LAYOUT = 1
# A matrix is stored as [tiles, pairs of inputs, TILE, 2], so that its sums stay in registers.
TILE = 64
# In front of it are a header of four int64s, and then its outputs' scales and biases.
HEADER_BYTES = 64
BYTE_LIMIT, WORD_LIMIT = 127, 32_767
# For each of a stack's layers, in this order, the manifest says where these are in the weights.
LAYER_PARTS = (
    "attention_norm",
    "projections",
    "query_biases",
    "table",
    "output",
    "feed_forward_norm",
    "expand",
    "contract",
)
SCALE_BYTES = 2 * 4 * TILE


def tiles_for(count: int) -> int:
    return (count + TILE - 1) // TILE


def record_parts(head_width: int) -> tuple[int, int]:
    """Where a record's values start, and where it ends.

    A head's cache has a record for each TILE places: their keys as a tile, the keys' scales, the
    values' scales, and the values as a matrix. Keys and values are bytes.
    """
    values = (head_width + 1) // 2 * 2 * TILE + SCALE_BYTES
    return values, values + tiles_for(head_width) * TILE * TILE
