"""INT8 rounding for the CPU."""

from torch import Tensor

# Without VNNI, x86 adds two products of unsigned and signed bytes into 16 bits, and saturates.
# One factor must give up a bit. Activations have the outliers, so the stored side does.
STORED_LIMIT = 63


def quantise(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return bytes and scales whose product is `x`, with one scale for each run along `dim`."""
    scale = x.abs().amax(dim, keepdim=True).clamp(min=1e-20) / STORED_LIMIT
    return (x / scale).round().char(), scale
