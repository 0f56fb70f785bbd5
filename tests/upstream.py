"""Puts LauraTSE's and FunCodec's tensors under our names."""

import re

import torch

STACKS = {
    "encoder": ("text_encoder", "text_enc_out_layer"),
    "selm": ("codec_lm.encoder", "codec_lm.decoder"),
    "arlm": ("codec_encoder", "codec_encoder_out_layer"),
}
STACK_NAMES = {
    r"embed\.0": "input",
    r"embed\.1": "input_norm",
    r"encoders": "layers",
    r"after_norm": "output_norm",
    r"norm_mha|norm1": "attention_norm",
    r"norm_ff|norm2": "feed_forward_norm",
    r"feed_forward\.w_1": "expand",
    r"feed_forward\.w_2": "contract",
    r"self_attn": "attention",
    r"linear_pos": "position",
    r"linear_out": "output",
    r"pos_bias_u": "content_bias",
    r"pos_bias_v": "position_bias",
}


class Inert:
    """Stands in for the optimiser and scheduler that upstream pickles beside its weights."""


def load(path):
    stand_ins = [
        (Inert, "funcodec.schedulers.warmup_lr.WarmupLR"),
        (Inert, "torch.optim.adam.Adam"),
        (lambda *_: {}, "collections.defaultdict"),
        dict,
    ]
    with torch.serialization.safe_globals(stand_ins):
        state = torch.load(path, "cpu", weights_only=True)
    return state.get("model_state_dict", state)


def under(state, prefix):
    return {k.removeprefix(prefix + "."): x for k, x in state.items() if k.startswith(prefix + ".")}


def stack_state(lauratse, name):
    body, head = STACKS[name]
    state = {f"output.{key}": x for key, x in under(lauratse, head).items()}
    for key, x in under(lauratse, body).items():
        for pattern, ours in STACK_NAMES.items():
            key = re.sub(pattern, ours, key)
        state[key] = x
    for key in [key for key in state if "linear_q" in key]:
        parts = [state.pop(key.replace("linear_q", f"linear_{part}")) for part in "qkv"]
        state[key.replace("linear_q", "query_key_value")] = torch.cat(parts)
    return state


def seanet_state(codec, half):
    return {
        "layers." + re.sub(r"conv(tr)?\.(?=conv|norm)", "", key).replace("convtr", "conv"): x
        for key, x in under(codec, f"{half}.model").items()
    }
