"""Names the parts of a model that the Triton kernels can stand in for. It imports no Triton."""

from collections.abc import Mapping

from streamtse.model.base import Model
from streamtse.model.codecs.mimi.transformer import Transformer
from streamtse.model.codecs.seanet import SeanetDecoder
from streamtse.model.layers.stack import Stack
from streamtse.model.segment_steps import SegmentSteps
from streamtse.model.steps import Steps


def kernel_parts(model: Model, steps: Steps, formats: Mapping[str, str]) -> list[str]:
    """Return the names of the modules that run at fixed shapes, and whose layers are all FP16.

    `steps` are the model's, and `formats` gives each layer's precision.
    """
    kinds: tuple[type, ...] = (Stack, SeanetDecoder, Transformer)
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    if isinstance(steps, SegmentSteps):  # whose other passes vary in length
        names = [ring.name for ring in steps.cached]
    return [
        part
        for part in names
        if {kind for name, kind in formats.items() if name.startswith(f"{part}.")} == {"fp16"}
    ]
