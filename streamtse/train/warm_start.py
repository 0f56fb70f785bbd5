"""Starts a model from another's weights, which may be those of a smaller one."""

import re

import torch
from torch import Tensor, nn

from streamtse.errors import SettingError

# What the source may have and the model lack, or have in another size: a refiner, which starts by
# changing nothing, and LauraTSE's start marker.
REPLACEABLE = r"codec\.refiner\..*|start"
# What the model may add. Each adds its result to the residual stream, through these last layers.
ADDED = r"\w+\.layers\.\d+\..*|voice_vector\.attention\..*"
LAST_LAYERS = r".*\.(output|contract)\.\w+"
# Not zero, so that the layers before them get gradients from the first step.
LAST_LAYER_SCALE = 0.05


@torch.no_grad()
def warm_start(model: nn.Module, source: dict[str, Tensor], name: str, prefix: str) -> None:
    """Copy `source`, the weights of the model `name`, to those of `model` that start with `prefix`.

    Layers that the source lacks are turned down, so that the model starts out much like it.
    """
    ours = {key: x for key, x in model.state_dict().items() if key.startswith(prefix)}
    fitting = {key for key in ours.keys() & source.keys() if ours[key].shape == source[key].shape}
    for key in sorted((ours.keys() | source.keys()) - fitting):
        added = key not in source and re.fullmatch(ADDED, key)
        if not (added or re.fullmatch(REPLACEABLE, key)):
            raise SettingError(
                f"{name} does not fit this recipe's model: they differ in {key}. "
                "Name another, or leave out `preset`."
            )
        if added and re.fullmatch(LAST_LAYERS, key):
            ours[key] *= LAST_LAYER_SCALE
    replaced = any(re.fullmatch(REPLACEABLE, key) for key in ours.keys() - fitting)
    for key in fitting:
        if not (replaced and re.fullmatch(REPLACEABLE, key)):
            ours[key].copy_(source[key])
