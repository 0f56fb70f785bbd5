"""Live LauraTSE: each chunk rereads the window that it ends, prompted with the tokens emitted."""

import numpy as np

from streamtse.errors import NotFiniteError
from streamtse.runtime.audio.samples import NOTHING, Samples
from streamtse.runtime.loops.token_decoder import NO_TOKENS, Speaker


class WindowLoop:
    def __init__(self, speaker: Speaker) -> None:
        self._speaker, self._window, self._tokens = speaker, NOTHING, NO_TOKENS

    def process(self, chunk: Samples, first: bool) -> Samples | None:
        speaker, manifest, workspace = (
            self._speaker,
            self._speaker.manifest,
            self._speaker.workspace,
        )
        if first and len(self._window):
            speaker.restart()
            self._window, self._tokens = NOTHING, NO_TOKENS
        chunking, delay = manifest.chunking, manifest.delay_samples
        heard = np.concatenate([self._window, chunk])
        self._window = heard[-chunking.context_samples :]
        earlier = (len(self._window) - len(chunk)) // speaker.hop
        spoken = self._tokens[len(self._tokens) - earlier :]
        with speaker.turn():
            try:
                self._tokens = speaker.speak(self._window, spoken, chunking.codec_frames)
            except NotFiniteError:
                return None
            workspace.write("mixture", np.pad(heard, (delay, 0))[None, -len(chunk) - delay :])
            workspace.write("active", np.array([1]))
            workspace.run(manifest.programs["first" if first else "next"])
        return workspace.read("output")[0]
