"""A run's folder. Each file is replaced whole, so a kill leaves the last save as it was."""

import dataclasses
import json
import math
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from streamtse.errors import CheckpointError, SettingError
from streamtse.io.files import SCRATCH_PREFIX, sha256, staged
from streamtse.model.checkpoints.files import save_checkpoint
from streamtse.train.recipe import Recipe


@dataclasses.dataclass
class Progress:
    """How far a run has come, and its best held-out score."""

    step: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # of all threads and processes, so a busy machine adds nothing
    best: float = math.inf


class RunFolder:
    """A run's saved state, checkpoint and log. Every process reads them, and one writes."""

    def __init__(self, path: Path, recipe: Recipe, speech_hash: str, writes: bool) -> None:
        self._path, self._writes = path, writes
        self.checkpoint, self._state = path / "model.safetensors", path / "state.pt"
        self.speech = path / f"speech-{speech_hash[:12]}"
        self._identity = recipe.model_dump(exclude={"minutes", "steps"}) | {"speech": speech_hash}
        if Path(recipe.start_from or "").is_file():  # it may be trained on, or moved
            self._identity["start_from"] = sha256(Path(recipe.start_from or ""))
        if writes:
            self._claim()

    def _claim(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._path / ".lock", blocking=False)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise self._taken("a run that is under way") from error
        for half_written in self._path.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(half_written)
        if self._state.exists():
            self._read()  # refuse before the speech is decoded
        elif self.checkpoint.exists() and not self.speech.exists():
            raise self._taken(f"a {self.checkpoint.name} that this run would replace")

    def release(self) -> None:
        """Let another run use the folder."""
        if self._writes:
            self._lock.release()

    def _taken(self, by: str) -> SettingError:
        return SettingError(f"{self._path} holds {by}. Choose another output folder.")

    def _read(self) -> dict[str, Any]:
        try:
            state = torch.load(self._state, "cpu", weights_only=True, mmap=True)
            changed = [k for k, x in self._identity.items() if state["identity"].get(k) != x]
        except (RuntimeError, KeyError, EOFError, ValueError, pickle.UnpicklingError) as error:
            raise CheckpointError(
                f"{self._state} cannot be read. In another output folder, go on with "
                f"--start-from {self.checkpoint}."
            ) from error
        if changed:
            raise self._taken(f"a run with other settings for {', '.join(changed)}")
        return state

    def resume(self, parts: dict[str, Any]) -> Progress:
        """Load the last save into `parts`, if there is one, and return its progress."""
        if not self._state.exists():
            return Progress()
        state = self._read()
        for name in parts.keys() & state.keys():  # only FP16 has a scaler
            parts[name].load_state_dict(state[name])
        return Progress(**state["progress"])

    def save_model(self, model: Any) -> None:
        """Replace the run's checkpoint with this model."""
        if self._writes:
            # The starter ships, and its weights are small enough to lose nothing in FP16.
            small = not model.config.generative
            save_checkpoint(model, self.checkpoint, torch.float16 if small else torch.float32)

    def save(self, parts: dict[str, Any], progress: Progress, scores: dict[str, float]) -> str:
        """Save all that resuming needs, and return the log's new line."""
        facts = {k: x for k, x in dataclasses.asdict(progress).items() if k != "best"} | scores
        line = json.dumps({name: round(x, 3) for name, x in facts.items()})
        if self._writes:
            state = {name: part.state_dict() for name, part in parts.items()}
            state |= {"identity": self._identity, "progress": dataclasses.asdict(progress)}
            with staged(self._state) as draft:
                torch.save(state, draft)
            with (self._path / "log.jsonl").open("a") as log:
                print(line, file=log)
        return line
