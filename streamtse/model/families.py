"""Each model family's config, network and steps, and the presets."""

from typing import Any, NamedTuple

from streamtse.chunking import Chunking, Offline
from streamtse.model.bandsplit.config import BANDSPLIT_PRESETS, BandSplitConfig
from streamtse.model.bandsplit.network import BandSplit
from streamtse.model.bandsplit.steps import BandSplitSteps
from streamtse.model.cache.ring import CachedAttention
from streamtse.model.gentse.config import GENTSE_PRESETS, GenConfig
from streamtse.model.gentse.network import GenTSE
from streamtse.model.gentse.steps import GenSteps
from streamtse.model.lauratse.network import LauraTSE
from streamtse.model.lauratse.steps import LauraSteps
from streamtse.model.startse import config
from streamtse.model.startse.network import StarTSE
from streamtse.model.startse.parts import Model
from streamtse.model.startse.steps import StarSteps
from streamtse.model.steps import Steps

Config = config.ModelConfig | GenConfig | BandSplitConfig


class Forms(NamedTuple):
    config: Any
    network: Any
    steps: Any


FAMILIES = {
    "startse": Forms(config.ModelConfig, StarTSE, StarSteps),
    "lauratse": Forms(config.ModelConfig, LauraTSE, LauraSteps),
    "gentse": Forms(GenConfig, GenTSE, GenSteps),
    "bandsplit": Forms(BandSplitConfig, BandSplit, BandSplitSteps),
}
ALL_PRESETS: dict[str, Config] = {**config.PRESETS, **GENTSE_PRESETS, **BANDSPLIT_PRESETS}


def config_from(values: dict[str, Any]) -> Config:
    return FAMILIES[values.get("family", "startse")].config.from_dict(values)


def network_for(sizes: Config) -> Any:
    return FAMILIES[sizes.family].network(sizes)


def steps_for(
    model: Model, chunking: Chunking | Offline, attention: type[CachedAttention] = CachedAttention
) -> Steps:
    return FAMILIES[model.config.family].steps(model, chunking, attention)
