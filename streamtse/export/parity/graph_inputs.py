"""Records what each graph of a bundle reads while it extracts speech. It needs no PyTorch."""

from collections.abc import Callable

import numpy as np

from streamtse.audio import read_model_rate
from streamtse.runtime.backends.base import Array, Backend, Workspace
from streamtse.runtime.backends.observed import ObservedBackend
from streamtse.runtime.extractor import Extractor
from streamtse.starter import DEMO_RECORDINGS

CHUNKS, OFFLINE_SAMPLES = 3, 32_000


def graph_inputs(backend: Backend) -> dict[str, dict[str, Array]]:
    """Return each graph's inputs by name, as they were for its last run on the demo's voices.

    In a graph for a batch, every slot has the same stream.
    """
    manifest, inputs = backend.manifest, dict[str, dict[str, Array]]()

    def observe(graph: str, workspace: Workspace, run: Callable[[], None]) -> None:
        inputs[graph] = {}
        for name in manifest.graphs[graph].inputs:
            slots = manifest.tensors[name].shape[0] if manifest.fixed_batch else 1
            inputs[graph][name] = np.repeat(workspace.read(name), slots, 0)
        run()

    woman, man, reference = (
        read_model_rate(DEMO_RECORDINGS / f"{name}.ogg")
        for name in ("woman", "man", "woman-reference")
    )
    extractor = Extractor.from_backend(ObservedBackend(backend, observe))
    voice = extractor.enroll(reference)
    if manifest.chunk_ms:
        count = CHUNKS * manifest.chunking.samples
        with extractor.open(voice) as stream:
            stream.push(np.resize(woman, count) + np.resize(man, count))
    else:
        extractor.extract(woman[:OFFLINE_SAMPLES] + man[:OFFLINE_SAMPLES], voice)
    return inputs
