"""Runs a GPU bundle inside a program that has CUDA work of its own.

    python examples/inside_a_cuda_program.py BUNDLE [pycuda]

streamtse works in the card's primary context and puts the thread's own context back after every
call. PyTorch is always in the primary context. With PyCUDA, import `pycuda.autoprimaryctx`:
`pycuda.autoinit` makes a second context, and the card would have to switch between the two.
"""

import sys

import numpy as np

from streamtse import Extractor
from streamtse.audio import read_model_rate
from streamtse.starter import DEMO_RECORDINGS


def energy_with_torch(samples: np.ndarray) -> float:
    """Compute the samples' energy on the GPU with PyTorch."""
    import torch

    return float(torch.from_numpy(samples).cuda().square().sum())


def energy_with_pycuda(samples: np.ndarray) -> float:
    """Compute the samples' energy on the GPU with PyCUDA."""
    import pycuda.autoprimaryctx  # noqa: F401
    from pycuda import gpuarray

    on_card = gpuarray.to_gpu(samples)
    return float(gpuarray.dot(on_card, on_card).get())


energy = energy_with_pycuda if sys.argv[2:] == ["pycuda"] else energy_with_torch
extractor = Extractor(sys.argv[1], device="cuda")
voice = extractor.enroll(read_model_rate(DEMO_RECORDINGS / "woman-reference.ogg"))
with extractor.open(voice) as stream:
    for packet in np.array_split(read_model_rate(DEMO_RECORDINGS / "woman.ogg"), 10):
        if len(clean := stream.push(packet)):
            print(f"{len(clean)} samples, with energy {energy(clean):.3f}")
