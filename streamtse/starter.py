"""Where the shipped starter model lives."""

from pathlib import Path

STARTER_CHECKPOINT = Path(__file__).parent / "data" / "starter.safetensors"
