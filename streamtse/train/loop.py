"""The training loop, on Accelerate. Killed at any moment, it goes on from its last save."""

import ctypes
import platform
import random
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import InitProcessGroupKwargs, broadcast
from tqdm import tqdm

from streamtse.acoustics import read_noises, read_rooms
from streamtse.chunking import SAMPLE_RATE, Chunking
from streamtse.errors import AudioError, SettingError
from streamtse.model.batch import Batch, Terms
from streamtse.model.checkpoints.hub import LICENCE
from streamtse.runtime.backends.base import Array
from streamtse.train.batches import step_seed, training_batches
from streamtse.train.capture import CapturedGradients
from streamtse.train.channels import Surroundings
from streamtse.train.corpus import Corpus, find_recordings, fingerprint, read_tapes, write_tapes
from streamtse.train.mixing import Mixer, tape_needed
from streamtse.train.muon import has_native_bf16
from streamtse.train.recipe import Recipe
from streamtse.train.run_folder import RunFolder
from streamtse.train.setup import first_model, objective_for, optimiser_for

WARM_UP = 0.01
SAVES, MAX_SECONDS_BETWEEN_SAVES = 12, 300
STEPS_PER_POINT = 20  # on the training curves
FITTING_BATCHES = 8
MAX_GRADIENT_NORM = 5.0
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
SET_UP_TIME = timedelta(hours=6)  # that the others wait while the first process reads the speech


class Trainer:
    """Sets up a run in its folder, or resumes the one that is there."""

    def __init__(self, recipe: Recipe, speech: Path, folder: Path, say: Callable[[str], None]):
        self._recipe, self._accelerator = recipe, _accelerator(recipe, folder)
        accelerator, main = self._accelerator, self._accelerator.is_main_process
        self._say = say if main else lambda _: None
        recordings = find_recordings(speech)
        _require_speakers(recipe, speech, len(recordings))
        surroundings = Surroundings(
            read_rooms(Path(recipe.rooms), held_out=False) if recipe.rooms else [],
            read_noises(Path(recipe.noise), held_out=False) if recipe.noise else [],
        )
        if recipe.start_from == "lauratse":
            self._say(LICENCE)
        with accelerator.main_process_first():
            model = first_model(recipe)
            torch.manual_seed(recipe.seed)
            self._objective = objective_for(recipe, model, len(recordings)).to(accelerator.device)
            if model.config.generative and not recipe.has_trained_codec:
                self._say(
                    "The codec is random and stays so: this model can learn tokens, not sound."
                )
            self._folder = RunFolder(folder, recipe, fingerprint(recordings), writes=main)
            if not self._folder.speech.exists():
                write_tapes(recordings, self._folder.speech)
        training, held_out = _split(recipe, speech, read_tapes(self._folder.speech))
        mixing = recipe.snr_db, recipe.shares if recipe.augment else None, surroundings
        self._mixer = Mixer(training, *mixing)
        self._held_out = self._set(Mixer(held_out, *mixing), recipe.held_out_batches)
        optimiser = optimiser_for(recipe, self._objective.train())
        self._parts = {"objective": self._objective, "optimiser": optimiser}
        if accelerator.scaler:
            self._parts["scaler"] = accelerator.scaler
        self._progress = self._folder.resume(self._parts)
        if not self._progress.step:
            fitting = self._set(self._mixer, FITTING_BATCHES)
            self._objective.begin(training, fitting, from_scratch=not recipe.has_trained_codec)
        self._replica, self._optimiser = accelerator.prepare(self._objective, optimiser)
        self._batches = training_batches(self._mixer, recipe, self._progress.step, accelerator)
        self._gradients: Callable[[Batch, Chunking], Terms] = self._eager_gradients
        # Graphs would leave out the hooks of several processes, and FP16's loss scaling.
        plain = accelerator.num_processes == 1 and not accelerator.scaler
        if accelerator.device.type == "cuda" and plain and self._objective.capturable:
            self._gradients = CapturedGradients(self._replica, list(self._objective.parameters()))

    def run(self) -> None:
        """Train to the recipe's length, saving along the way."""
        accelerator, progress = self._accelerator, self._progress
        _keep_freed_memory()
        self._say(
            f"Training from step {progress.step}, in {accelerator.num_processes} process(es) on "
            f"{accelerator.device.type}, with mixed precision: {accelerator.mixed_precision}."
        )
        # Points that a killed run drew after its last save are dropped.
        purge = {"tensorboard": {"purge_step": progress.step + 1}}
        accelerator.init_trackers("tensorboard", init_kwargs=purge)
        quiet = None if accelerator.is_main_process else True
        shape = "{l_bar}{bar}| {elapsed}<{remaining}"
        try:
            with tqdm(
                None, "Training", 1, initial=self._done, bar_format=shape, disable=quiet
            ) as bar:
                while self._done < 1:
                    line = self._save(self._learn_until_a_save(bar))
                    with bar.external_write_mode():
                        self._say(line)
        finally:
            accelerator.end_training()
            self._folder.release()
        self._say(f"Wrote {self._folder.checkpoint}. Give it to export-engines with --model.")

    @property
    def _done(self) -> float:
        return min(self._recipe.progress(self._progress.step, self._progress.seconds), 1)

    def _chunking(self, step: int) -> Chunking:
        chunk_ms, context = (
            self._recipe.shape(step)[0],
            self._objective.model.config.context_seconds,
        )
        return Chunking(chunk_ms, max(context, chunk_ms / 1000))

    def _set(self, mixer: Mixer, count: int) -> list[Batch]:
        shape, device = self._recipe.shape(0)[1:], self._accelerator.device
        return [mixer.batch(self._recipe.seed + index, *shape).to(device) for index in range(count)]

    def _learn_until_a_save(self, bar: tqdm) -> list[Terms]:
        progress, accelerator = self._progress, self._accelerator
        began, goal = time.monotonic() - progress.seconds, min(self._done + 1 / SAVES, 1)
        latest, terms = progress.seconds + MAX_SECONDS_BETWEEN_SAVES, []
        computing_since = time.process_time()
        while self._done < goal and progress.seconds < latest:
            terms.append(self._learn())
            progress.step, progress.seconds = progress.step + 1, time.monotonic() - began
            if accelerator.num_processes > 1:  # all keep the first one's clock
                clock = torch.tensor(progress.seconds, device=accelerator.device)
                progress.seconds = float(broadcast(clock))
            if progress.step % STEPS_PER_POINT == 0:
                self._draw("training", _means(terms[-STEPS_PER_POINT:]))
            bar.update(self._done - bar.n)
        progress.cpu_seconds += (time.process_time() - computing_since) * accelerator.num_processes
        return terms

    def _learn(self) -> Terms:
        recipe, accelerator, step = self._recipe, self._accelerator, self._progress.step
        torch.manual_seed(step_seed(recipe, step, accelerator.process_index))
        terms = self._gradients(next(self._batches), self._chunking(step))
        accelerator.clip_grad_norm_(self._objective.parameters(), MAX_GRADIENT_NORM)
        warmed = recipe.progress(step + 1, self._progress.seconds) / WARM_UP
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak_rate"] * min(warmed, 1 - self._done)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return terms

    def _eager_gradients(self, batch: Batch, chunking: Chunking) -> Terms:
        loss, terms = self._replica(batch.to(self._accelerator.device), chunking)
        self._accelerator.backward(loss)
        return terms

    def _save(self, terms: list[Terms]) -> str:
        objective, chunking = self._objective, self._chunking(0)
        torch.manual_seed(self._recipe.seed)
        with torch.no_grad():
            held_out = _means([objective.eval()(batch, chunking)[1] for batch in self._held_out])
        objective.train()
        if not np.isfinite(held_out["loss"]):
            raise SettingError(
                f"Training diverged by step {self._progress.step}; the last save is untouched. "
                "Start again with lower rates, or with a higher precision."
            )
        self._draw("held_out", held_out)
        if held_out[objective.criterion] < self._progress.best:
            self._progress.best = held_out[objective.criterion]
            self._folder.save_model(objective.model)
        scores = _means(terms) | {f"held_out_{name}": x for name, x in held_out.items()}
        return self._folder.save(self._parts, self._progress, scores)

    def _draw(self, curve: str, values: dict[str, float]) -> None:
        self._accelerator.log({f"{k}/{curve}": x for k, x in values.items()}, self._progress.step)


def _accelerator(recipe: Recipe, folder: Path) -> Accelerator:
    on_gpu = torch.cuda.is_available()
    if recipe.precision == "fp16" and not on_gpu:
        raise SettingError('FP16 training needs a GPU. Set precision = "auto".')
    auto = "bf16" if has_native_bf16(on_gpu) else "fp16" if on_gpu else "no"
    precision = {"auto": auto, "fp32": "no"}.get(recipe.precision, recipe.precision)
    # Accelerate keeps the first run's precision for the whole process, and refuses another.
    AcceleratorState._reset_state()
    return Accelerator(
        cpu=not on_gpu,
        mixed_precision=precision,
        log_with="tensorboard",
        project_dir=folder,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=SET_UP_TIME)],
    )


def _keep_freed_memory() -> None:
    """glibc gives each large tensor's pages back, and faulting them in again slows a CPU's step."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def _require_speakers(recipe: Recipe, speech: Path, count: int) -> None:
    if count < recipe.held_out_speakers + 2:
        seconds = tape_needed(recipe.longest_crop_seconds) / SAMPLE_RATE
        raise AudioError(
            f"{speech} has at most {count} speakers with {seconds:.1f} s of audio or more. "
            f"Give at least {recipe.held_out_speakers + 2}, or lower held_out_speakers."
        )


def _split(recipe: Recipe, speech: Path, tapes: dict[str, Array]) -> tuple[Corpus, Corpus]:
    # Ordered before short tapes are dropped, so that stages with other crops hold out the same.
    order = random.Random(recipe.seed).sample(sorted(tapes), len(tapes))
    tapes = {k: x for k, x in tapes.items() if len(x) >= tape_needed(recipe.longest_crop_seconds)}
    _require_speakers(recipe, speech, len(tapes))
    names = [name for name in order if name in tapes][: recipe.held_out_speakers]
    held_out = {name: tapes.pop(name) for name in names}
    weights = recipe.speaker_weights
    return Corpus(tapes, weights), Corpus(held_out, weights)


def _means(rows: list[Terms]) -> dict[str, float]:
    return {name: torch.stack([row[name] for row in rows]).mean().item() for name in rows[0]}
