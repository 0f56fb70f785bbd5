"""The GPU's kernels, in Triton. They are compiled at export, so the runtime needs no Triton."""
