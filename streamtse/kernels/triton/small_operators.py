"""Fuses the many small PyTorch operators round StarTSE's stacks, for the PyTorch backend."""

from functools import cache, partial

from torch import Tensor

from streamtse.chunking import MEL_HOP
from streamtse.kernels.triton import levels
from streamtse.kernels.triton.launcher import Launcher, span
from streamtse.model.codecs.funcodec import FunCodec
from streamtse.model.codecs.level import TINY
from streamtse.model.layers import features
from streamtse.model.layers.features import Features
from streamtse.model.startse.steps import StarSteps
from streamtse.model.steps import Steps

MOST_HOPS = 63  # a longer chunk does not fit in one thread block's registers


def fuse_small_operators(steps: Steps, launch: Launcher) -> None:
    """Make `steps` level a chunk's features and output with kernels, and reuse its constants."""
    for own in (x for x in steps.modules() if isinstance(x, StarSteps)):
        model = own.model
        vars(model)["absolute_positions"] = cache(model.absolute_positions)
        if own.chunking.mel_frames <= MOST_HOPS:
            vars(model.features)["forward"] = partial(_features, model.features, launch)
            if isinstance(model.codec, FunCodec):
                vars(model.codec)["level"] = partial(_level, model.codec, launch)


def _features(
    module: Features, launch: Launcher, spectrum: Tensor, level: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if level is None:  # a whole reference
        return Features.forward(module, spectrum)
    power = features.power(spectrum) @ module.filters
    slots, frames, bands = power.shape
    results = launch.empty(power, *power.shape), launch.empty(power, slots, frames)
    launch(
        levels.relative_decibels,
        (slots,),
        *(power, level, *results),
        FRAMES=frames,
        FRAMES_SPAN=span(frames),
        BANDS=bands,
        POWER_FLOOR=features.POWER_FLOOR,
        LEVEL_FLOOR=features.LEVEL_FLOOR_DB,
        FALL=features.LEVEL_FALL_DB_PER_FRAME,
        RANGE=features.RANGE_DB,
        CENTRE=module.centre_db,
        UNIT=module.unit_db,
        warps=16,
    )
    return results


def _level(
    codec: FunCodec, launch: Launcher, window: Tensor, mixture: Tensor, last_loudness: Tensor
) -> tuple[Tensor, Tensor]:
    slots, hops = len(mixture), mixture.shape[1] // MEL_HOP - 1
    results = launch.empty(mixture, *mixture.shape), launch.empty(mixture, slots, 1)
    launch(
        levels.level_chunk,
        (slots,),
        *(window, mixture, last_loudness, codec.fade_in, *results),
        HISTORY=window.shape[1] // (hops * MEL_HOP) - 1,
        HOPS=hops,
        HOPS_SPAN=span(hops + 1),
        HOP=MEL_HOP,
        TINY=TINY,
        warps=16,
    )
    return results
