"""Exports the starter's checkpoint as the graphs that ship in the package.

Run it, as `make starter-graphs`, whenever the checkpoint or the exporter changes.
"""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from streamtse.export.bundle import export_bundle
from streamtse.export.onnx.weights import WeightsFile
from streamtse.export.parity.compare import compare
from streamtse.export.parity.source import source_model
from streamtse.export.target import CPU_SLOTS, Target
from streamtse.io.files import staged
from streamtse.runtime.backends.onnx_cpu.backend import OnnxBackend
from streamtse.runtime.manifest import WEIGHTS, read_manifest
from streamtse.runtime.starter_bundle import SHIPPED_CHUNKS_MS, file_suffix
from streamtse.starter import STARTER_BUNDLE

# With a batched decode step, which `load_starter` leaves out unless it is to serve many streams.
TARGET = Target(max_streams=CPU_SLOTS)
# Biases and scales are the same for every chunk size, so only shapes and axes stay in a graph.
INLINE_BYTES = 256
NARROWED_BYTES = 8_192
INT16_PEAK = 32_767
# A table is rounded only if its peak is within this many times its usual entry. A mask's is not.
MAX_CREST = 100


def narrowed(array: np.ndarray) -> tuple[np.ndarray, float | None] | None:
    """Return the array in 16 bits, with the scale that restores it if it needs one.

    Weights come from an FP16 checkpoint, and distances are small, so both are kept exactly.
    Computed tables, such as the Fourier transform's, are rounded to 1/65,534 of their peak.
    """
    if array.dtype not in (np.float32, np.int64):
        return None
    with np.errstate(over="ignore"):
        exact = array.astype(np.float16 if array.dtype == np.float32 else np.int16)
    if np.array_equal(exact, array):
        return exact, None
    peak = float(np.abs(array).max())
    if array.dtype == np.int64 or not peak < MAX_CREST * np.median(np.abs(array[array != 0])):
        return None
    return np.rint(array * (INT16_PEAK / peak)).astype(np.int16), peak / INT16_PEAK


def shrink(model: ir.Model) -> None:
    """Store large constants in 16 bits. ONNX Runtime widens them once, when it loads the graph."""
    graph = model.graph
    for node in graph:  # these only help a person to read the graph
        node.name = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
    for name, value in list(graph.initializers.items()):
        assert value.const_value is not None
        wide = value.const_value
        if wide.nbytes < NARROWED_BYTES or not (found := narrowed(wide.numpy())):
            continue
        array, scale = found
        graph.register_initializer(stored := ir.val(f"{name}.16", const_value=ir.tensor(array)))
        nodes = [ir.node("Cast", [stored], {"to": wide.dtype})]
        if scale:
            nodes.append(ir.node("Constant", [], {"value_float": scale}))
            nodes.append(ir.node("Mul", [node.outputs[0] for node in nodes]))
        for index, node in enumerate(nodes):
            node.outputs[0].name = f"{name}.wide{index}"
        graph.insert_before(graph[0], nodes)
        value.replace_all_uses_with(nodes[-1].outputs[0])
        del graph.initializers[name]


def merge(bundles: list[Path], folder: Path) -> None:
    """Put bundles of different chunk sizes into one folder, with each weight stored once."""
    weights, manifests = WeightsFile(folder, INLINE_BYTES), []
    for bundle in bundles:
        manifest = read_manifest(bundle)
        if manifest.fused:
            raise SystemExit("This model has fused kernels, which would have to be compiled first.")
        suffix, paths = file_suffix(manifest.chunking.chunk_ms), [folder / WEIGHTS]
        for graph in sorted(bundle.glob("*.onnx")):
            model = ir.external_data.load_to_model(ir.load(graph))
            shrink(model)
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
        for chunk_ms in SHIPPED_CHUNKS_MS:  # again, as merging has rounded some tables
            manifest = read_manifest(draft, suffix=file_suffix(chunk_ms))
            compare(source_model(manifest), OnnxBackend(draft, manifest, 1)).require_pass()
    size = sum(path.stat().st_size for path in STARTER_BUNDLE.iterdir())
    print(f"Wrote {STARTER_BUNDLE}: {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
