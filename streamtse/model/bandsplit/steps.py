"""The band-split network as two graphs: `enroll` for each voice, and `separator` for each chunk."""

import torch

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.model.bandsplit.memory import Memory
from streamtse.model.bandsplit.network import BandSplit
from streamtse.model.cache.ring import CachedAttention, Tensors
from streamtse.model.steps import State, Steps


class BandSplitSteps(Steps):
    model: BandSplit
    chunking: Chunking

    def __init__(
        self,
        model: BandSplit,
        chunking: Chunking,
        attention: type[CachedAttention] = CachedAttention,
    ) -> None:
        super().__init__(model, chunking)

    def programs(self) -> dict[str, list[str]]:
        return {"enroll": ["enroll"], "first": ["separator"], "next": ["separator"]}

    def caches(self, slots: int) -> Tensors:
        return {}

    def inputs(self, slots: int) -> Tensors:
        floats = self._shaped(
            slots,
            torch.float32,
            reference=(self.model.config.reference_frames * MEL_HOP,),
            samples=(self.chunking.samples,),
            last_hop=(MEL_HOP,),
            tail=(MEL_HOP,),
            **self.model.state_shapes(),
        )
        return floats | self._shaped(slots, torch.int64, reference_frames=(), active=())

    def enroll(self, state: State) -> Tensors:
        return {"voice": self.model.enroll(state["reference"], state["reference_frames"])}

    def separator(self, state: State) -> Tensors:
        mixture, memory = torch.cat([state["last_hop"], state["samples"]], 1), Memory(state)
        spectrum = self.model.features.spectrum(mixture)
        filtered = self.model.filtered(spectrum, state["voice"], self.chunking.mel_frames, memory)
        updates = memory.updates | {"last_hop": mixture[:, -MEL_HOP:]}
        return self._finish_chunk(state, self.model.synthesis(filtered), updates)
