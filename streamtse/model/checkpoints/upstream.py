"""Reads LauraTSE's and FunCodec's own checkpoints and configs, without running anything in them."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from streamtse.errors import CheckpointError, SettingError
from streamtse.model.codecs.seanet import STRIDES
from streamtse.model.families import config_from, network_for
from streamtse.model.lauratse.config import LauraConfig
from streamtse.model.layers.features import MEL_BANDS
from streamtse.model.layers.stack import StackConfig
from streamtse.model.startse.parts import Network

MAX_CONFIG_BYTES = 1_000_000
MAX_LAYERS = 1_000
# For each of our stacks, upstream's names for its layers and for its output projection.
STACKS = {
    "encoder": ("text_encoder", "text_enc_out_layer"),
    "selm": ("codec_lm.encoder", "codec_lm.decoder"),
    "arlm": ("codec_encoder", "codec_encoder_out_layer"),
}
STACK_PARTS = {
    "input": "embed.0",
    "input_norm": "embed.1",
    "layers": "encoders",
    "output_norm": "after_norm",
    "attention_norm": "norm_mha",
    "feed_forward_norm": "norm_ff",
    "expand": "feed_forward.w_1",
    "contract": "feed_forward.w_2",
    "attention": "self_attn",
    "position": "linear_pos",
    "output": "linear_out",
    "content_bias": "pos_bias_u",
    "position_bias": "pos_bias_v",
}
SELM_PARTS = STACK_PARTS | {"attention_norm": "norm1", "feed_forward_norm": "norm2"}
MARKERS, MARKER_ROWS = "lm_embedding.weight", ("start", "task", "separator")
CODEBOOKS, CODEC_CODEBOOKS = "quantizer_codebook.embed", "quantizer.rq.model.embed"
# Only training reads these. LauraTSE's own `quantizer` is all zeros.
UNUSED = r"quantizer_codebook\.codec_index_shift|quantizer\.rq\.model\.\w+"
CODEC_UNUSED = r"(discriminator|mel_spec_transforms)\..+|quantizer\.rq\.model\.(?!embed$)\w+"

# Settings that change the arithmetic but no shape, and the values that we implement.
CONFORMER = {
    "input_layer": "linear",
    "normalize_before": True,
    "rel_pos_type": "latest",
    "pos_enc_layer_type": "rel_pos",
    "selfattention_layer_type": "rel_selfattn",
    "activation_type": "swish",
    "use_cnn_module": False,
    "macaron_style": False,
}
REQUIRED = {
    "audio_fs": 16_000,
    "input_size": MEL_BANDS,
    "mel_config.n_fft": 512,
    "mel_config.hop_size": 256,
    "mel_config.log_mel": True,
    "model_conf.predict_nq": 2,
    "model_conf.codec_lm_conf.pos_enc": "rel_pos",
    "model_conf.codec_lm_conf.bidirectional_inputs": True,
    **{f"{s}_encoder_conf.{k}": v for s in ("text", "codec") for k, v in CONFORMER.items()},
}
SEANET = {"ratios": list(STRIDES), "norm": "time_group_norm", "causal": False, "activation": "ELU"}
CODEC_REQUIRED = {
    "sampling_rate": 16_000,
    **{f"{half}coder_conf.{k}": v for half in ("en", "de") for k, v in SEANET.items()},
}


class UpstreamFiles(NamedTuple):
    """The paths of the four released files that make up a LauraTSE."""

    checkpoint: Path
    config: Path
    codec_checkpoint: Path
    codec_config: Path


def import_lauratse(files: UpstreamFiles, family: str = "lauratse") -> Network:
    """Build a model from upstream's files. With `family="startse"`, it is a start for training."""
    config = _read_config(files)
    sources = _Tensors(files.checkpoint), _Tensors(files.codec_checkpoint)
    # On the meta device, so that no memory is allocated until the files confirm the config's sizes.
    with torch.device("meta"):
        wanted = network_for(config).state_dict()
    state = {name: _take(name, like, *sources) for name, like in wanted.items()}
    codebooks = sources[1].take(CODEC_CODEBOOKS, state["codebooks.entries"].shape)
    sources[0].require_all_taken(UNUSED)
    sources[1].require_all_taken(CODEC_UNUSED)
    if not torch.allclose(codebooks, state["codebooks.entries"], atol=1e-3):
        raise CheckpointError(
            f"{CODEBOOKS} in {files.checkpoint} differs from the codebooks in "
            f"{files.codec_checkpoint}. Give the codec that the model was trained with."
        )
    model = network_for(config_from(dataclasses.asdict(config) | {"family": family})).eval()
    model.load_state_dict({name: state[name] for name in model.state_dict()})
    # The weights have never seen StarTSE's causal masks or its interleaved sequence.
    model.untrained = family == "startse"
    return model


def _take(name: str, like: Tensor, model: "_Tensors", codec: "_Tensors") -> Tensor:
    """Fetch our tensor `name` from upstream's, joining query, key and value where we fuse them."""
    owner, *path = name.split(".")
    if owner in MARKER_ROWS:
        return model.take(MARKERS, (len(MARKER_ROWS), *like.shape))[MARKER_ROWS.index(owner)]
    if owner == "codebooks":
        return model.take(CODEBOOKS, like.shape)
    if owner == "codec":
        key = ".".join(path).replace(".layers.", ".model.")
        upsamples = re.match(r"decoder\.model\.(3|6|9|12|15)\.", key)
        wrapped = r"convtr.\1" if upsamples else r"conv.\1"
        key = re.sub(r"\b(conv|norm)\b", wrapped, key).replace("convtr.conv.", "convtr.convtr.")
        return codec.take(key, like.shape)
    body, head = STACKS[owner]
    if path[0] == "output":
        return model.take(f"{head}.{path[1]}", like.shape)
    parts = SELM_PARTS if owner == "selm" else STACK_PARTS
    key = ".".join([body, *(parts.get(part, part) for part in path)])
    if "query_key_value" not in key:
        return model.take(key, like.shape)
    shape = like.chunk(3)[0].shape
    return torch.cat(
        [model.take(key.replace("query_key_value", f"linear_{x}"), shape) for x in "qkv"]
    )


class _Placeholder:
    """Stands in for the optimiser and scheduler that LauraTSE pickles beside its weights."""


class _Tensors:
    """The tensors of an upstream checkpoint, with a record of which have been used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._taken: set[str] = set()
        _require_file(path)
        stand_ins: list[Any] = [
            (_Placeholder, "funcodec.schedulers.warmup_lr.WarmupLR"),
            (_Placeholder, "torch.optim.adam.Adam"),
            (lambda *_: {}, "collections.defaultdict"),
            dict,
        ]
        try:
            with torch.serialization.safe_globals(stand_ins):
                state = torch.load(path, "cpu", weights_only=True)
            self._tensors = dict(state.get("model_state_dict", state))
        except Exception as error:  # a damaged pickle can raise anything
            named = re.search(r"GLOBAL (\S+)", str(error))
            cause = f"asks to run {named[1]}" if named else "is damaged or is not a checkpoint"
            raise CheckpointError(f"{path} {cause}. Give the released .pth file, whole.") from error

    def take(self, key: str, shape: tuple[int, ...]) -> Tensor:
        """Return a tensor as FP32, after checking its shape and that it is finite."""
        tensor = self._tensors.get(key)
        if not isinstance(tensor, Tensor):
            raise self._mismatch(f"has no tensor {key}")
        if tensor.shape != shape:
            raise self._mismatch(f"has {key} of shape {list(tensor.shape)}, not {list(shape)}")
        if not tensor.isfinite().all():
            raise CheckpointError(f"{key} in {self._path} holds NaN or infinity. Get another copy.")
        self._taken.add(key)
        return tensor.float()

    def require_all_taken(self, unused: str) -> None:
        """Raise if a tensor was never taken, unless its name matches the pattern `unused`."""
        for key in self._tensors:
            if key not in self._taken and not re.fullmatch(unused, str(key)):
                raise self._mismatch(f"has an extra tensor, {key}")

    def _mismatch(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} {fault}. Check that each file is given with the right option, and that "
            "each config is its checkpoint's own."
        )


class _Config:
    """An upstream YAML config, checked against the settings that we implement."""

    def __init__(self, path: Path, required: dict[str, Any]) -> None:
        self._path = path
        _require_file(path)
        try:
            small = path.stat().st_size <= MAX_CONFIG_BYTES
            self._values = yaml.safe_load(path.read_bytes()) if small else None
        except yaml.YAMLError:
            self._values = None
        if not isinstance(self._values, dict):
            raise CheckpointError(f"{path} is not a plain YAML config. Give the checkpoint's own.")
        for key, value in required.items():
            if self._get(key, value) != value:
                raise CheckpointError(
                    f"{path} sets {key} otherwise than to {value}, which is all that is supported. "
                    "Give a model with the released architecture."
                )

    def _get(self, key: str, default: Any) -> Any:
        values = self._values
        for part in key.split("."):
            values = values.get(part) if isinstance(values, dict) else None
        return default if values is None else values

    def size(self, key: str, default: int | None = None, maximum: int = 1 << 20) -> int:
        """Return the positive integer at a dotted key."""
        size = self._get(key, default)
        if type(size) is not int or not 0 < size <= maximum:
            raise CheckpointError(f"{self._path} gives no usable {key}. Give the checkpoint's own.")
        return size

    def stack(self, block: str, names: str) -> StackConfig:
        """Read a stack's sizes. `names` are the keys of width, heads, feed-forward and layers."""
        *widths, layers = (f"{block}.{name}" for name in names.split())
        try:
            width, heads, feed_forward = map(self.size, widths)
            return StackConfig(width, heads, feed_forward, self.size(layers, maximum=MAX_LAYERS))
        except SettingError as error:
            raise CheckpointError(f"In {block} of {self._path}, {error}.") from error


def _read_config(files: UpstreamFiles) -> LauraConfig:
    model, codec = _Config(files.config, REQUIRED), _Config(files.codec_config, CODEC_REQUIRED)
    conformer = "output_size attention_heads linear_units num_blocks"
    return LauraConfig(
        encoder=model.stack("text_encoder_conf", conformer),
        selm=model.stack("model_conf.codec_lm_conf", "att_unit head unit layer"),
        arlm=model.stack("codec_encoder_conf", conformer),
        dimension=codec.size("encoder_conf.dimension", 128),
        codec_width=codec.size("decoder_conf.n_filters", 32),
        codebooks=codec.size("quantizer_conf.num_quantizers"),
        codebook_size=(size := codec.size("quantizer_conf.codebook_size")),
        top_k=min(LauraConfig.top_k, size),
    )


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"There is no file {path}. Check the path.")
