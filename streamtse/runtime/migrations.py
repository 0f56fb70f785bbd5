"""Brings the manifests of earlier formats up to date, in memory. Files are never rewritten.

The numbers here describe what those releases wrote, and so must not follow today's constants.
"""

from typing import Any

Json = dict[str, Any]


def migrated(values: Json) -> Json:
    """Return a manifest's JSON in the present format, without its `format_version`."""
    values = dict(values)
    if values.pop("format_version") < 2:
        values |= _codec_and_decoding(values["config"])
        values = _renamed(values, "wider_layers", "higher_precision_layers")
        values["fixed_batch"] = values["gpu"] is not None
        values["tensors"] = {
            name: _renamed(spec, "stretch", "dynamic_axis")
            for name, spec in values["tensors"].items()
        }
        if values["fused"]:
            values["fused"] = _fused(values["fused"])
    return values


def _renamed(entry: Json, old: str, new: str) -> Json:
    return {new if key == old else key: value for key, value in entry.items()}


def _fused(fused: Json) -> Json:
    """Format 1 did not record the layout, and told the two kinds of call apart by their keys."""
    fused = _renamed(fused, "pieces", "calls")
    calls = {
        graph: [call | {"type": "subgraph" if "graph" in call else "kernel"} for call in untagged]
        for graph, untagged in fused["calls"].items()
    }
    return fused | {"layout": 1, "calls": calls}


def _codec_and_decoding(config: Json) -> Json:
    """Format 1 left these to be inferred from the model's family."""
    codec: Json = {"sample_rate": 16_000}
    if config["family"] == "gentse":
        codec |= {"name": "simcodec", "hop": 320, "delay": 0, "codebooks": 1}
        codec["codebook_size"] = config["codec"]["size"]
        decoding: Json = {"stacks": ["semantic", "acoustic"], "then": [], "centred": False}
        return {
            "codec": codec,
            "decoding": decoding | {"encoder_axis": "heard", "encoder_hop": 320},
        }
    codec |= {"name": config["codec"], "hop": 640, "delay": 256}
    codec["generative"] = config["codec"] != "envelope"
    codec |= {name: config[name] for name in ("codebooks", "codebook_size")}
    if config["family"] == "startse":
        return {"codec": codec, "decoding": None}
    decoding = {"stacks": ["selm"], "then": ["arlm"], "centred": True}
    decoding |= {"encoder_axis": "mel_frames", "encoder_hop": 256}
    return {"codec": codec, "decoding": decoding | {"end_token": config["codebook_size"]}}
