"""The data that ships in the package."""

from pathlib import Path

STARTER_CHECKPOINT = Path(__file__).parent / "data" / "starter.safetensors"
MIMI_CHECKPOINT = Path(__file__).parent / "data" / "startse-mimi.safetensors"
STARTER_BUNDLE = Path(__file__).parent / "data" / "starter"
DEMO_RECORDINGS = Path(__file__).parent / "data" / "demo"
