"""Turns off the usage reporting that our dependencies have on by default."""

import os
import sys

OPT_OUTS = {
    # ONNX Runtime stores a device ID and queues events for upload as soon as it is imported.
    "ORT_DISABLE_TELEMETRY": "1",
    # The hub client, its Xet downloader and transformers all read this one.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # transformers asks a web service to convert any model that has no safetensors file.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_telemetry() -> None:
    """Set each opt-out variable that the user has not set. Child processes inherit them."""
    unset = {name: value for name, value in OPT_OUTS.items() if name not in os.environ}
    os.environ.update(unset)
    # These two read their variable on import, which the host program may have done already.
    if "ORT_DISABLE_TELEMETRY" in unset and (runtime := sys.modules.get("onnxruntime")):
        runtime.disable_telemetry_events()
    if "HF_HUB_DISABLE_TELEMETRY" in unset and (
        constants := sys.modules.get("huggingface_hub.constants")
    ):
        vars(constants)["HF_HUB_DISABLE_TELEMETRY"] = True
