"""Runs our TensorRT code against the names and signatures of real bindings.

Run as a program, with the bindings and empty stand-ins for their libraries on the paths. Each
object is a proxy that allows only what its real class has, and returns a proxy of the class that
the real signature names.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import tensorrt_bindings as real

from streamtse.export.tensorrt.engine_builder import _build
from streamtse.runtime.backends.cuda.tensorrt_library import logger
from streamtse.runtime.backends.cuda.tensorrt_runner import EngineRunner
from streamtse.runtime.manifest import EngineBuild

PLAIN = {"bool": True, "str": "name", "None": None, "int": 0}
RANGES = {"name": [[1, 1], [1, 2], [1, 3]]}
used = set()


def check_call(function, arguments):
    """Return what the first overload that takes these arguments returns."""
    for parameters, result in re.findall(r"\w+\((self: .*)\) -> (\S+)", function.__doc__):
        parameters = re.split(r", (?=\w+: )", parameters)[1:]
        if sum("=" not in p for p in parameters) <= len(arguments) <= len(parameters):
            kinds = [
                type(x).__name__ if not isinstance(x, Proxy) else x.kind.__name__ for x in arguments
            ]
            accepted = {"Logger": "logger", "bytes": "buffer", "list": "dims"}
            if all(
                accepted.get(k, k).lower() in p.lower()
                for k, p in zip(kinds, parameters, strict=False)
            ):
                used.add(function.__doc__.split("(")[0])
                return (
                    PLAIN[result]
                    if result in PLAIN
                    else Proxy(getattr(real, result.split(".")[-1]))
                )
    raise TypeError(f"{arguments} do not fit {function.__doc__}")


class Proxy:
    def __init__(self, kind):
        vars(self)["kind"] = kind

    def __getattr__(self, name):
        member = getattr(self.kind, name)
        return 1 if isinstance(member, property) else lambda *x: check_call(member, x)

    def __setattr__(self, name, value):
        assert getattr(self.kind, name).fset is not None

    def __iter__(self):
        assert self.kind.__getitem__
        return iter([])


class Module:
    def __getattr__(self, name):
        member = getattr(real, name)
        if name not in ("Builder", "OnnxParser", "Runtime"):
            return member
        return lambda *arguments: check_call(member.__init__, arguments) or Proxy(member)


trt, build = Module(), EngineBuild("tensorrt", real.__version__, "sm89")
assert _build(trt, logger(trt), Path("graph.onnx"), RANGES, build).kind is real.IHostMemory
engine = trt.Runtime(logger(trt)).deserialize_cuda_engine(b"")
resources = SimpleNamespace(keep=lambda item: item, allocate=lambda size: 256)
bound = EngineRunner(trt, engine, "graph", ["name"]).bind({"name": 256}, resources)
bound.reshape({"name": [1, 2]})
bound.launch(1)
assert bound.capturable()
if "ATTENTION_INPUT" in real.LayerType.__members__:
    assert real.IAttentionInputLayer.attention and real.IAttention.decomposable.fset
print(real.__version__, *sorted(used))
