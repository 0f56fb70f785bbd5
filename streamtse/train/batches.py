"""The stream of training batches. A GPU's are mixed ahead of time, by worker processes."""

import itertools
import sys
from collections.abc import Iterator

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

from streamtse.model.batch import Batch
from streamtse.train.mixing import Mixer
from streamtse.train.recipe import Recipe


def step_seed(recipe: Recipe, step: int, process: int) -> int:
    """The seed of all that is random in one process's step."""
    return int(np.random.SeedSequence([recipe.seed, step, process]).generate_state(1)[0])


class _BatchByStep(Dataset[Batch]):
    def __init__(self, mixer: Mixer, recipe: Recipe, process: int) -> None:
        self._mixer, self._recipe, self._process = mixer, recipe, process

    def __getitem__(self, step: int) -> Batch:
        seed = step_seed(self._recipe, step, self._process)
        return self._mixer.batch(seed, *self._recipe.shape(step)[1:])


def training_batches(
    mixer: Mixer, recipe: Recipe, first_step: int, accelerator: Accelerator
) -> Iterator[Batch]:
    """Each step's batch, from `first_step` on. They are the same with any number of workers."""
    on_gpu = accelerator.device.type == "cuda"
    # On a CPU, a worker would only take a core from the model.
    workers = max(torch.get_num_threads() - 1, 1) if on_gpu else 0
    dataset = _BatchByStep(mixer, recipe, accelerator.process_index)
    steps = itertools.count(first_step)
    loader = DataLoader(
        dataset,
        None,
        sampler=steps,
        num_workers=workers,
        pin_memory=on_gpu,
        # Forked workers share the tapes. Any other kind is sent a copy of them all.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
    )
    return iter(loader)
