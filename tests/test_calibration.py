"""Calibration keeps a higher precision for just the layers that FP16 or INT8 would break."""

import dataclasses

import numpy as np
import pytest
import soundfile
import torch
from support import MIXTURE, tiny_model

from streamtse import AudioError, BackendError
from streamtse.calibration.plan import calibrate
from streamtse.chunking import Chunking
from streamtse.export.parity.compare import compare
from streamtse.runtime.backends.pytorch.loading import backend_for, manifest_for

CHUNKING = Chunking(160, 0.32)


def fp16_passes(model, plan):
    """Check parity in PyTorch, where FP16 really overflows. ONNX Runtime's CPU would use FP32."""
    backend = backend_for(model, manifest_for(model, CHUNKING, plan, 1), torch.device("cpu"))
    try:
        return compare(model, backend).passed
    except BackendError:  # the output was not finite
        return False


def scale_feed_forward(model):
    model.selm.layers[1].expand.weight *= 1e6
    model.selm.layers[1].contract.weight *= 1e-6
    return ["selm.layers.1.expand", "selm.layers.1.contract"]


def scale_codec(model):
    model.codec.decoder.layers[3].conv.weight *= 1e6
    return ["codec.decoder.layers.3.conv"]


def shift_keys(model):
    """Add a constant to the keys. Softmax ignores it, but FP16 then cannot tell the keys apart."""
    model.encoder.layers[0].attention.query_key_value.bias[16:32] += 7000
    model.encoder.layers[0].attention.output.weight *= 10
    return ["encoder.layers.0.attention.query_key_value"]


@pytest.mark.parametrize("strain", [scale_feed_forward, scale_codec, shift_keys])
def test_just_the_layers_that_fp16_would_break_stay_fp32(strain):
    model = tiny_model().requires_grad_(False)
    kept = strain(model)
    plan = calibrate(model, CHUNKING, "fp16", on_gpu=True)
    assert plan.higher_precision_layers() == dict.fromkeys(kept, "fp32")
    assert all(f"{name} stays fp32" in plan.text() for name in kept)
    assert fp16_passes(model, plan)
    plain = dataclasses.replace(plan, formats=dict.fromkeys(plan.formats, "fp16"))
    assert not fp16_passes(model, plain)


def test_an_ordinary_model_is_fp16_throughout():
    plan = calibrate(tiny_model(), CHUNKING, "fp16", on_gpu=True)
    assert set(plan.formats.values()) == {"fp16"}


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_layer_whose_input_has_an_outlier_is_not_quantised(on_gpu):
    model = tiny_model().requires_grad_(False)
    layer = model.selm.layers[0]
    layer.feed_forward_norm.weight[0] *= 200
    layer.expand.weight[:, 0] /= 200
    plan = calibrate(model, CHUNKING, "int8", on_gpu)
    assert plan.higher_precision_layers()["selm.layers.0.expand"] == ("fp16" if on_gpu else "fp32")
    assert plan.formats["selm.layers.1.expand"] == "int8"


def test_the_users_speech_is_what_is_measured(tmp_path):
    def error(speech):
        plan = calibrate(tiny_model(), CHUNKING, "int8", False, speech)
        return plan.audits["encoder.layers.0.expand"].int8_error

    with pytest.raises(AudioError, match="holds no audio"):
        error(tmp_path)
    soundfile.write(tmp_path / "a.wav", np.tile(MIXTURE[:, None], 2), 48_000)
    assert error(tmp_path) == error(tmp_path / "a.wav") != error(None)
