"""The training loop. It runs for a set time, and resumes from its folder when run again."""

import dataclasses
import json
import pickle
import random
import time
from pathlib import Path

import torch
from tqdm import tqdm

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import AudioError, CheckpointError, SettingError
from streamtse.files import staged
from streamtse.model.checkpoint import load_model, random_model, save_checkpoint
from streamtse.model.startse import StarTSE
from streamtse.train.corpus import Corpus, read_tapes
from streamtse.train.mixing import Batch, Mixer, Shares, tape_needed
from streamtse.train.muon import Muon
from streamtse.train.objective import Objective
from streamtse.train.recipe import Recipe

WARM_UP = 0.01
SAVES = 12
MAX_SECONDS_BETWEEN_SAVES = 300
SET_BATCHES = 8  # for validation, and for fitting the codebooks


class Trainer:
    def __init__(self, recipe: Recipe, speech: Path, folder: Path, device: torch.device) -> None:
        self.recipe, self.folder = recipe, folder
        model = _first_model(recipe)
        self.step, self.seconds, self.best_error_db = 0, 0.0, float("inf")
        training, held_out = _split(recipe, speech, device)
        self.mixer = Mixer(training, recipe.seed, Shares(**recipe.shares))
        self.validation = self._set(Mixer(held_out, recipe.seed, None))
        self.objective = Objective(model, len(training.lengths)).to(device)
        self.optimisers = _optimisers(self.objective, recipe)
        if (folder / "state.pt").exists():
            self._resume()
        elif recipe.start_from:
            self.objective.fit_speakers(training)
        else:
            self.objective.fit_codebooks(self._set(self.mixer))

    def run(self) -> Path:
        """Train for the rest of the recipe's time. Return the checkpoint that validated best."""
        total = self.recipe.minutes * 60
        between_saves = min(total / SAVES, MAX_SECONDS_BETWEEN_SAVES)
        began = time.monotonic() - self.seconds
        bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(None, "Training", total, bar_format=bar_format, disable=None) as bar:
            while self.seconds < total:
                next_save = min(self.seconds + between_saves, total)
                terms: list[dict[str, torch.Tensor]] = []
                while not terms or self.seconds < next_save:
                    terms.append(self._learn(self.seconds / total))
                    self.seconds = time.monotonic() - began
                    bar.update(min(self.seconds, total) - bar.n)
                bar.write(self._save(_means(terms)))
        return self.folder / "model.safetensors"

    def _set(self, mixer: Mixer) -> list[Batch]:
        return [mixer.batch(*self.recipe.shape(0)[1:]) for _ in range(SET_BATCHES)]

    def _learn(self, progress: float) -> dict[str, torch.Tensor]:
        chunking, size, samples, frames = self.recipe.shape(self.step)
        loss, terms = self.objective(self.mixer.batch(size, samples, frames), chunking)
        self.objective.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.objective.parameters(), 5.0)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * min(progress / WARM_UP, 1 - progress)
            optimiser.step()
        self.step += 1
        return terms

    def _save(self, terms: dict[str, float]) -> str:
        with torch.no_grad():
            chunking = self.recipe.chunkings[0]
            scores = _means([self.objective(batch, chunking)[1] for batch in self.validation])
        if scores["error_db"] < self.best_error_db:
            self.best_error_db = scores["error_db"]
            save_checkpoint(self.objective.model, self.folder / "model.safetensors", torch.float16)
        state = {
            "recipe": dataclasses.asdict(self.recipe),
            "progress": (self.step, self.seconds, self.best_error_db),
            "objective": self.objective.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
        }
        with staged(self.folder / "state.pt") as draft:
            torch.save(state, draft)
        progress = {"step": self.step, "seconds": round(self.seconds, 1)}
        line = json.dumps(progress | terms | {"held_out_error_db": scores["error_db"]})
        with (self.folder / "log.jsonl").open("a") as log:
            print(line, file=log)
        return line

    def _resume(self) -> None:
        path = self.folder / "state.pt"
        try:
            state = torch.load(path, "cpu", weights_only=True)
            if state["recipe"] | {"minutes": self.recipe.minutes} != vars(self.recipe):
                raise SettingError(
                    f"{self.folder} holds a run of another recipe. Choose another output folder."
                )
            self.objective.load_state_dict(state["objective"])
            for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
        except (RuntimeError, KeyError, EOFError, pickle.UnpicklingError) as error:
            raise CheckpointError(
                f"{path} is damaged or was trained on other speakers. Choose another output folder."
            ) from error
        self.step, self.seconds, self.best_error_db = state["progress"]
        self.mixer.generator.manual_seed(self.recipe.seed + self.step)


def _first_model(recipe: Recipe) -> StarTSE:
    source = recipe.start_from
    model = load_model(source) if source else random_model(recipe.config, recipe.seed)
    if not isinstance(model, StarTSE) or model.config != recipe.config:
        raise SettingError(f"{source} is not a model of preset {recipe.preset}. Name one that is.")
    return model


def _split(recipe: Recipe, speech: Path, device: torch.device) -> tuple[Corpus, Corpus]:
    needed = tape_needed(recipe.longest_crop_seconds)
    tapes = read_tapes(speech, needed)
    if len(tapes) < recipe.held_out_speakers + 2:
        raise AudioError(
            f"{speech} has {len(tapes)} speaker folders with {needed / SAMPLE_RATE:.1f} s of audio "
            f"or more. Give at least {recipe.held_out_speakers + 2}, or lower held_out_speakers."
        )
    names = random.Random(recipe.seed).sample(sorted(tapes), recipe.held_out_speakers)
    held_out = {name: tapes.pop(name) for name in names}
    weights = recipe.speaker_weights
    return Corpus(tapes, weights, device), Corpus(held_out, weights, device)


def _optimisers(objective: Objective, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices, which learn much faster under it, and AdamW for the rest."""
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, parameter in objective.named_parameters():
        is_matrix = ".layers." in name and name.endswith(".weight") and parameter.ndim == 2
        (matrices if is_matrix else others).append(parameter)
    return [
        Muon(matrices, recipe.matrix_rate, recipe.weight_decay),
        torch.optim.AdamW(others, recipe.other_rate, (0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def _means(rows: list[dict[str, torch.Tensor]]) -> dict[str, float]:
    return {
        name: round(torch.stack([row[name] for row in rows]).mean().item(), 3) for name in rows[0]
    }
