"""Makes a checkpoint from `streamtse train startse-mimi` the one that ships in the package.

Usage: python tools/ship_mimi.py CHECKPOINT
"""

import sys
from pathlib import Path

from streamtse.model.checkpoints.files import load_checkpoint, save_without_starter
from streamtse.starter import MIMI_CHECKPOINT

if __name__ == "__main__":
    save_without_starter(load_checkpoint(Path(sys.argv[1])), MIMI_CHECKPOINT)
