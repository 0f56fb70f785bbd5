"""Symmetric integer quantisation."""

from torch import Tensor

# Without VNNI, x86 sums pairs of UINT8 x INT8 products in 16 bits, which can saturate. So one
# factor must use only 7 bits. We choose the weights and cached keys, as activations have outliers.
STORED_LIMIT = 63
SYMMETRIC_LIMIT = 127  # TensorRT's, for weights and activations
SMALLEST_SCALE = 1e-7  # avoids dividing by zero when the input is all zeros


def quantise(x: Tensor, dim: int, limit: int = STORED_LIMIT) -> tuple[Tensor, Tensor]:
    """Return integers within +/-`limit`, and scales, whose product approximates `x`.

    The integers have the shape of `x`, and are INT8 if they fit and INT16 otherwise. Values along
    `dim` share a scale, so the scales have size 1 on that axis.
    """
    scale = x.abs().amax(dim, keepdim=True) / limit + SMALLEST_SCALE
    quantised = (x / scale).round()
    return quantised.char() if limit <= SYMMETRIC_LIMIT else quantised.short(), scale
