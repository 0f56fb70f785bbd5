"""The registry of model families. Each family is a package, and one entry here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamtse.chunking import Chunking, Offline
from streamtse.model.base import Config, Model
from streamtse.model.batch import BatchAdapter
from streamtse.model.cache.ring import CachedAttention
from streamtse.model.gentse.adapter import GenAdapter
from streamtse.model.gentse.config import GENTSE_PRESETS, GenConfig
from streamtse.model.gentse.network import GenTSE
from streamtse.model.gentse.steps import GenSteps
from streamtse.model.lauratse.config import LAURATSE_PRESETS, LauraConfig
from streamtse.model.lauratse.network import LauraTSE
from streamtse.model.lauratse.steps import LauraSteps
from streamtse.model.startse.adapter import StarAdapter
from streamtse.model.startse.config import PRESETS, ModelConfig
from streamtse.model.startse.network import StarTSE
from streamtse.model.startse.steps import StarSteps
from streamtse.model.startse_mimi.config import MIMI_PRESETS, MimiConfig
from streamtse.model.startse_mimi.network import StarTSEMimi
from streamtse.model.startse_mimi.steps import MimiSteps
from streamtse.model.steps import Steps


class Family(NamedTuple):
    """The classes that make up a family."""

    config: type[Config]
    network: Any  # a `Model`: the whole-sequence forward, which trains and judges parity
    steps: Any  # a `Steps`: the same modules as cached graphs, which are exported
    presets: Mapping[str, Config]
    adapter: type[BatchAdapter] | None = None  # how it reads a batch, if it is trained on tokens
    trains_as: str | None = None  # the family that its weights are a warm start for


FAMILIES = {
    "startse": Family(ModelConfig, StarTSE, StarSteps, PRESETS, StarAdapter),
    "startse-mimi": Family(MimiConfig, StarTSEMimi, MimiSteps, MIMI_PRESETS),
    "lauratse": Family(LauraConfig, LauraTSE, LauraSteps, LAURATSE_PRESETS, trains_as="startse"),
    "gentse": Family(GenConfig, GenTSE, GenSteps, GENTSE_PRESETS, GenAdapter),
}
ALL_PRESETS = {name: x for family in FAMILIES.values() for name, x in family.presets.items()}


def config_from(values: dict[str, Any]) -> Config:
    """Rebuild a config from a checkpoint's or a manifest's JSON."""
    return FAMILIES[values.get("family", "startse")].config.from_dict(values)


def network_for(config: Config) -> Any:
    """Make a network of these sizes, with random weights."""
    return FAMILIES[config.family].network(config)


def steps_for(
    model: Model, chunking: Chunking | Offline, attention: type[CachedAttention] = CachedAttention
) -> Steps:
    """Wrap a network as cached graphs, whose KV caches have the format of `attention`."""
    return FAMILIES[model.config.family].steps(model, chunking, attention)
