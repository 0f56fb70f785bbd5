"""A new GenTSE, with the front ends and the codec that a recipe names."""

import dataclasses
from typing import Any

import safetensors.torch

from streamtse.model.checkpoints.files import random_model
from streamtse.model.gentse.config import GenConfig
from streamtse.model.gentse.front_ends import pretrained_dac, pretrained_wavlm
from streamtse.pretrained import loading
from streamtse.train.recipe import Pretrained


def with_pretrained_parts(config: GenConfig, names: Pretrained, seed: int) -> Any:
    """Make a GenTSE whose frozen parts have the named weights, and their sizes."""
    shapes: dict[str, Any] = {}
    states = {}
    if names.codec:
        with loading(f"the codec {names.codec}", "gentse"):
            states["codec"] = safetensors.torch.load_file(names.codec)
    if names.wavlm:
        with loading(f"the WavLM {names.wavlm}", "gentse"):
            layers = config.wavlm.num_hidden_layers
            shapes["wavlm"], states["encoder.wavlm"] = pretrained_wavlm(names.wavlm, layers)
    if names.dac:
        with loading(f"the DAC {names.dac}", "gentse"):
            shapes["dac"], states["encoder.dac"] = pretrained_dac(names.dac)
    model = random_model(dataclasses.replace(config, **shapes), seed)
    for part, state in states.items():
        with loading(f"the weights for {part}", "gentse"):
            model.get_submodule(part).load_state_dict(state)
    return model
