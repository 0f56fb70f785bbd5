"""The CPU's fused kernels, which Numba compiles on the machine that runs them.

Start with `runner.py`, which calls the kernels: `decode.run_stack` for a Transformer stack,
`seanet.run_seanet` for FunCodec's decoder, and `mimi_convolutions.py` and `mimi_transformer.py`.
`weights.py` writes the file that they read.

This module holds the storage formats that the exporter and the kernels agree on. It does not need
Numba.
"""

# The version of fused.bin's layout. Raise it with any change to what the kernels expect there.
FUSED_LAYOUT = 1
# A matrix is stored in tiles of TILE outputs each, as [tiles, pairs of inputs, TILE, 2]. A tile's
# sums fit in registers, and x86 multiplies and adds a pair of inputs in one instruction.
TILE = 64
# Before the tiles come a header of four int64s (see `arithmetic.Matrix`), and then an FP32 scale
# and bias for each output.
HEADER_BYTES = 64
INT8_LIMIT, INT16_LIMIT = 127, 32_767
# For each layer of a stack, the manifest lists the offsets of these parts in fused.bin.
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
# The size of a KV cache record's scales: an FP32 for each of its keys, and for each of its values.
SCALE_BYTES = 2 * 4 * TILE


def tiles_for(count: int) -> int:
    """Return the number of tiles needed to cover `count` items."""
    return (count + TILE - 1) // TILE


def rotary_cache_rows(capacity: int) -> int:
    """Return the rows of Mimi's KV cache, which are padded so that loops over them vectorise."""
    return capacity + -capacity % 32


def record_parts(head_width: int) -> tuple[int, int]:
    """Return the byte offset of the values in a KV cache record, and the record's size.

    A head's cache has one record for every TILE positions. A record holds their INT8 keys as one
    tile, the keys' scales, the values' scales, and the INT8 values as a tiled matrix.
    """
    values = (head_width + 1) // 2 * 2 * TILE + SCALE_BYTES
    return values, values + tiles_for(head_width) * TILE * TILE
