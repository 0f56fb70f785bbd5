"""Spares the tests work that our libraries repeat or that nothing reads. No result changes.

A test that runs a process of its own goes without these.
"""

from dataclasses import replace
from functools import cache

import torch.fx.config
from onnxscript import TracedOnnxFunction


def shorten_exports():
    # For each graph, the exporter parses the source of all its operators again.
    TracedOnnxFunction.function_ir = property(cache(TracedOnnxFunction.function_ir.fget))
    # It also records where each node was made, which our export then removes.
    torch.fx.config.do_not_emit_stack_traces = True


def shorten_triton_interpreter():
    """It tests each integer operation for overflow, but ignores the answer unless in debug mode."""
    try:
        from triton.runtime.interpreter import interpreter_builder as builder
    except ImportError:
        return
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
