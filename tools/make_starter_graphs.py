"""Exports the starter's checkpoint as the graphs that ship in the package.

Run it, as `make starter-graphs`, whenever the checkpoint or the exporter changes.
"""

import dataclasses
import tempfile
from pathlib import Path

import onnx_ir as ir

from streamtse.export.bundle import export_bundle
from streamtse.export.onnx.weights import WeightsFile
from streamtse.export.target import CPU_SLOTS, Target
from streamtse.io.files import staged
from streamtse.runtime.manifest import WEIGHTS, read_manifest
from streamtse.runtime.starter_bundle import SHIPPED_CHUNKS_MS, file_suffix
from streamtse.starter import STARTER_BUNDLE

# With a batched decode step, which `load_starter` leaves out unless it is to serve many streams.
TARGET = Target(max_streams=CPU_SLOTS)


def merge(bundles: list[Path], folder: Path) -> None:
    """Put bundles of different chunk sizes into one folder, with each weight stored once."""
    weights, manifests = WeightsFile(folder), []
    for bundle in bundles:
        manifest = read_manifest(bundle)
        if manifest.fused:
            raise SystemExit("This model has fused kernels, which would have to be compiled first.")
        suffix, paths = file_suffix(manifest.chunking.chunk_ms), [folder / WEIGHTS]
        for graph in sorted(bundle.glob("*.onnx")):
            model = ir.external_data.load_to_model(ir.load(graph))
            weights.save(model, graph.stem + suffix)
            paths.append(folder / f"{graph.stem}{suffix}.onnx")
        manifests.append((dataclasses.replace(manifest, file_suffix=suffix), paths))
    for manifest, paths in manifests:  # only now is the hash of the weights final
        manifest.write(folder, paths)


def main() -> None:
    """Export and check each chunk size, and then replace the shipped folder."""
    with tempfile.TemporaryDirectory() as scratch, staged(STARTER_BUNDLE) as draft:
        bundles = [Path(scratch, str(chunk_ms)) for chunk_ms in SHIPPED_CHUNKS_MS]
        for chunk_ms, bundle in zip(SHIPPED_CHUNKS_MS, bundles, strict=True):
            export_bundle("starter", bundle, chunk_ms, TARGET, print)
        draft.mkdir()
        merge(bundles, draft)
    size = sum(path.stat().st_size for path in STARTER_BUNDLE.iterdir())
    print(f"Wrote {STARTER_BUNDLE}: {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
