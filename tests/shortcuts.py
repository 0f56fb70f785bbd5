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
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
    # It tests each integer operation for overflow, but ignores the answer unless in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    # It also patches all of `triton.language` again whenever a kernel calls a function.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once_for_each_module(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang = patch_once_for_each_module
    interpreter.GridExecutor.__call__ = launch_afresh
