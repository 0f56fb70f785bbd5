"""What the Triton kernels share. Weights and caches are FP16, and sums are FP32.

Arguments in capitals are fixed at compile time, and `X_SPAN` is `X` rounded up to a power of two.

From sm90 on, a kernel may start while the one before it still runs (programmatic dependent launch),
which hides its launch and the loading of its weights. So every thread block calls `begin` first,
and calls `wait` before it writes anything, or reads what a recent kernel wrote. OVERLAP is 0 for
no overlap, 1 to let the next kernel start once this one has waited, and 2 to let it start at once.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MASKED = tl.constexpr(-1e30)
LINE = tl.constexpr(64)  # FP16 weights in a line of the L2 cache

# The fields of a slot's attention window. They count along the keys in order of time: the prefix,
# and then the ring from its oldest block. A relative distance is then a plain difference.
START = tl.constexpr(0)  # the position of the pass's first query
PREFIX_START = tl.constexpr(1)  # the first real position of the prefix
RING_START = tl.constexpr(2)  # the first real position after the prefix
ROTATION = tl.constexpr(3)  # the row of the ring at which its oldest block begins
ACTIVE = tl.constexpr(4)  # 0 for an idle slot, whose keys are not read
FIELDS = tl.constexpr(8)


@triton.jit
def begin(OVERLAP: constexpr) -> None:
    """Mark the start of a kernel."""
    if OVERLAP == 2:
        gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: constexpr) -> None:
    """Wait until every earlier kernel has finished."""
    if OVERLAP > 0:
        gdc_wait()
    if OVERLAP == 1:
        gdc_launch_dependents()


@triton.jit
def prefetch(
    weight: tensor, first: tensor, COUNT: constexpr, TOTAL: constexpr, OVERLAP: constexpr
) -> None:
    """Start to bring COUNT of the TOTAL weights, from `first` on, into the L2 cache."""
    if OVERLAP > 0:
        for start in range(0, COUNT, 128 * LINE):
            index = tl.minimum(start + tl.arange(0, 128) * LINE, COUNT - 1)
            address = (weight + tl.minimum(first + index, TOTAL - 1)).to(tl.int64)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address], tl.int32, False, 1
            )


@triton.jit
def standardised(x: tensor, in_range: tensor, WIDTH: constexpr, EPS: constexpr) -> tensor:
    """Bring the WIDTH real values of `x` [1, span] to a mean of 0 and a variance of 1."""
    x = tl.where(in_range, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + EPS)


@triton.jit
def activated(x: tensor, ACTIVATION: constexpr) -> tensor:
    """Apply "relu", "silu", "gelu", "elu" or "none". A NaN stays a NaN."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    if ACTIVATION == "elu":
        x = tl.where(x < 0, tl.exp(tl.minimum(x, 0.0)) - 1, x)
    return x


@triton.jit
def cache_row(position: tensor, rotation: tensor, PREFIX: constexpr, RING: constexpr) -> tensor:
    """Return the row of a KV cache that holds each position of the attention window."""
    rotated = position + rotation
    rotated = tl.where(rotated < PREFIX + RING, rotated, rotated - RING)
    return tl.where(position < PREFIX, position, rotated)


@triton.jit
def is_real(position: tensor, window: tensor, PREFIX: constexpr) -> tensor:
    """Return whether each position of the attention window holds a key, and not padding."""
    first = tl.where(
        position < PREFIX, tl.load(window + PREFIX_START), tl.load(window + RING_START)
    )
    return position >= first
