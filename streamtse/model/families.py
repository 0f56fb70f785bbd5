"""Each model family's network and steps."""

from typing import Any

from streamtse.chunking import Chunking, Offline
from streamtse.model.config import ModelConfig
from streamtse.model.lauratse import LauraTSE
from streamtse.model.lauratse_steps import LauraSteps
from streamtse.model.network import Network
from streamtse.model.ring import CachedAttention
from streamtse.model.startse import StarTSE
from streamtse.model.startse_steps import StarSteps
from streamtse.model.steps import Steps

FAMILIES: dict[str, tuple[type[Network], Any]] = {
    "startse": (StarTSE, StarSteps),
    "lauratse": (LauraTSE, LauraSteps),
}


def network_for(config: ModelConfig) -> Network:
    return FAMILIES[config.family][0](config)


def steps_for(
    model: Network, chunking: Chunking | Offline, attention: type[CachedAttention] = CachedAttention
) -> Steps:
    return FAMILIES[model.config.family][1](model, chunking, attention)
