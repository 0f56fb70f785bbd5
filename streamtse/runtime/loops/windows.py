"""Live LauraTSE: each chunk rereads the window that it ends, prompted with the tokens emitted."""

import numpy as np

from streamtse.errors import NotFiniteError
from streamtse.runtime.audio.samples import NOTHING, Samples
from streamtse.runtime.backends.base import Array
from streamtse.runtime.loops.token_decoder import NO_TOKENS, TokenDecoder


class WindowLoop:
    """One live stream's window of recent audio, and the tokens generated for it."""

    def __init__(self, decoder: TokenDecoder) -> None:
        self._decoder, self._window, self._tokens = decoder, NOTHING, NO_TOKENS

    def set_voice(self, start: dict[str, Array]) -> None:
        """Start afresh, from the state that enrolment gave."""
        self._decoder.set_voice(start)
        self._window, self._tokens = NOTHING, NO_TOKENS

    def process(self, chunk: Samples, first: bool) -> Samples | None:
        """Return a chunk's output. `first` starts afresh from the voice."""
        decoder, manifest, workspace = (
            self._decoder,
            self._decoder.manifest,
            self._decoder.workspace,
        )
        if first and len(self._window):
            decoder.restart()
            self._window, self._tokens = NOTHING, NO_TOKENS
        chunking, delay = manifest.chunking, manifest.delay_samples
        samples = np.concatenate([self._window, chunk])
        self._window = samples[-chunking.context_samples :]
        earlier = (len(self._window) - len(chunk)) // decoder.hop
        prompt = self._tokens[len(self._tokens) - earlier :]
        with decoder.turn():
            try:
                self._tokens = decoder.generate(self._window, prompt, len(chunk) // decoder.hop)
            except NotFiniteError:
                return None
            workspace.write("mixture", np.pad(samples, (delay, 0))[None, -len(chunk) - delay :])
            workspace.write("active", np.array([1]))
            workspace.run(manifest.programs["first" if first else "next"])
        return workspace.read("output")[0]
