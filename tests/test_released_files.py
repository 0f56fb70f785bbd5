"""Checkpoints, bundles and voices that users stored open in every later release.

`data/format-1.tar.xz` was written by commit 9ea1b8e, from tiny seeded models. Never write it
again: for a new format, add an archive beside it. `expected.npz` in it has a mixture, and what
each bundle made of it there, greedily.
"""

import tarfile

import numpy as np
import pytest
from support import ROOT, cli, relative_error

from streamtse import Extractor, Voice
from streamtse.model.checkpoints.files import load_model
from streamtse.model.families import steps_for
from streamtse.runtime.backends.pytorch.backend import TorchBackend
from streamtse.runtime.manifest import read_manifest

# Each bundle's checkpoint, and how far INT8 rounding may differ between processors.
BUNDLES = {
    "plain": ("startse", 1e-4),
    "int8": ("envelope", 5e-3),
    "fused": ("startse", 5e-3),
    "offline": ("lauratse", 1e-4),
    "gentse": ("gentse", 1e-4),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    with tarfile.open(ROOT / "tests/data/format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def error_of(extractor, stored, name):
    expected = np.load(stored / "expected.npz")
    output = extractor.extract(expected["mixture"], Voice.load(stored / "speaker.voice"), top_k=1)
    return relative_error(output, expected[name])


def test_a_saved_voice_has_the_same_samples(stored):
    samples = Voice.load(stored / "speaker.voice").samples
    np.testing.assert_array_equal(samples, np.load(stored / "expected.npz")["voice"])


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_gives_the_same_sound_and_still_matches_its_checkpoint(stored, name):
    model, limit = BUNDLES[name]
    extractor = Extractor(stored / name, threads=1)
    assert bool(extractor.backend.manifest.fused) == (name == "fused")
    assert error_of(extractor, stored, name) < limit
    assert cli("verify", stored / name, "--model", stored / f"{model}.safetensors").exit_code == 0


@pytest.mark.parametrize("name", ["plain", "int8", "offline", "gentse"])
def test_a_checkpoint_gives_the_same_sound_and_describes_itself_as_its_bundle_does(stored, name):
    model, manifest = (
        load_model(str(stored / f"{BUNDLES[name][0]}.safetensors")),
        read_manifest(stored / name),
    )
    backend = TorchBackend(steps_for(model, manifest.cut))
    assert (backend.manifest.codec, backend.manifest.decoding) == (
        manifest.codec,
        manifest.decoding,
    )
    limit = 5e-2 if manifest.precision == "int8" else 1e-4
    assert error_of(Extractor.from_backend(backend), stored, name) < limit
