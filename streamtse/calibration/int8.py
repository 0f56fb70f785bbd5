"""INT8 rounding."""

from torch import Tensor

# Without VNNI, x86 adds two products of unsigned and signed bytes into 16 bits, and saturates.
# One factor must give up a bit. Activations have the outliers, so the stored side does.
STORED_LIMIT = 63
SYMMETRIC_LIMIT = 127  # TensorRT's, for weights and activations
SMALLEST_SCALE = 1e-7  # so that all zeros divide


def quantise(x: Tensor, dim: int, limit: int = STORED_LIMIT) -> tuple[Tensor, Tensor]:
    """Return integers and scales whose product is `x`, with one scale for each run along `dim`."""
    scale = x.abs().amax(dim, keepdim=True) / limit + SMALLEST_SCALE
    whole = (x / scale).round()
    return whole.char() if limit <= SYMMETRIC_LIMIT else whole.short(), scale
