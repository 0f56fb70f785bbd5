"""StarTSE as cached steps of fixed shape. Each graph maps named tensors to named tensors.

A chunk goes through `encoder`, `selm_prefill`, `selm_step` for each further frame, `arlm` and
`codec`. A graph that returns a name it has read updates that state. All state starts at zero,
apart from what `enroll` returns.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from streamtse.chunking import MEL_HOP, Chunking
from streamtse.errors import SettingError
from streamtse.model.codecs import DELAY_SAMPLES, SeanetCodec
from streamtse.model.config import TOKENS_PER_FRAME
from streamtse.model.ring import CachedAttention, Ring, RingPass, Tensors, if_active
from streamtse.model.sampling import sample
from streamtse.model.startse import LAST, SELM_PADDING, StarTSE

State = Mapping[str, Tensor]


class Steps(nn.Module):
    def __init__(
        self, model: StarTSE, chunking: Chunking, attention: type[CachedAttention] = CachedAttention
    ) -> None:
        super().__init__()
        self.model, self.chunking = model, chunking
        self.generative = isinstance(model.codec, SeanetCodec)
        if self.generative and model.config.history == "full":
            raise SettingError(
                "A codec with full history grows with the stream, so it runs only in PyTorch's "
                'whole-sequence forward. Set history to "one" or "none".'
            )
        self.rereads_latents = self.generative and model.config.history == "one"
        self.encoder_ring, self.selm_ring, self.arlm_ring = self.rings = [
            Ring(name, getattr(model, name), layout, attention)
            for name, layout in model.layouts(chunking).items()
        ]

    def programs(self) -> dict[str, list[str]]:
        """The graphs to run, in order, for a voice, for a first chunk and for each later one."""
        steps = ["selm_step"] * (self.chunking.codec_frames - 1)
        latents = ["encoder", "selm_prefill", *steps, "arlm"]
        return {
            "enroll": ["enroll"],
            "first": [*latents, "codec_first" if self.rereads_latents else "codec"],
            "next": [*latents, "codec"],
        }

    def caches(self, slots: int) -> Tensors:
        """The state that is updated in place, as shapes and types only."""
        return {name: x for ring in self.rings for name, x in ring.caches(slots).items()}

    def zeros(self, slots: int) -> Tensors:
        """The host's inputs and the state of streams that have no voice yet."""
        config, frames = self.model.config, self.chunking.codec_frames
        device = self.model.task.device
        floats = {
            "reference": (config.reference_frames * MEL_HOP,),
            "samples": (self.chunking.samples,),
            "uniform": (frames, TOKENS_PER_FRAME),
            "last_hop": (MEL_HOP,),
            "level": (1,),
            "last_latents": (frames, config.dimension),
            "loudness": (1,),
            "tail": (DELAY_SAMPLES,),
        }
        integers = ("reference_frames", "top_k", "active", "position")
        state = self.caches(slots)
        state["last_tokens"] = torch.empty(slots, 1, TOKENS_PER_FRAME, dtype=torch.int64)
        state |= {name: torch.empty(slots, *shape) for name, shape in floats.items()}
        state |= {name: torch.empty(slots, dtype=torch.int64) for name in integers}
        for ring in self.rings:
            state |= ring.convolution_state(slots)
        return {
            name: torch.zeros(x.shape, dtype=x.dtype, device=device) for name, x in state.items()
        }

    def enroll(self, state: State) -> Tensors:
        """What a stream starts with. A cache's entry is its leading corner: the prefix."""
        features = self.model.log_mel(state["reference"])
        selm, arlm, voice = self.model.enroll(features, state["reference_frames"])
        start = self.selm_ring.pack(selm.layers) | self.arlm_ring.pack(arlm.layers)
        return start | {"prefix_length": selm.length} | ({} if voice is None else {"voice": voice})

    def encoder(self, state: State) -> Tensors:
        mixture = torch.cat([state["last_hop"], state["samples"]], 1)
        spectrum = self.model.features.spectrum(mixture)
        features, levels = self.model.features(spectrum, state["level"])
        memory = RingPass(self.encoder_ring, state, self.chunking.mel_frames)
        voice = state["voice"] if self.model.voice_vector else None
        return {
            "context": self.model.encode(features, voice, memory),
            **({"mixture": mixture} if self.generative else {"spectrum": spectrum}),
            **if_active(state, "last_hop", mixture[:, -MEL_HOP:]),
            **if_active(state, "level", levels[:, -1:]),
            **memory.updates,
        }

    def selm_prefill(self, state: State) -> Tensors:
        prompt = self.model.selm_prompt(state["last_tokens"], state["context"])
        frame = state["position"] - state["position"]  # a constant could not be a graph output
        tokens = torch.zeros_like(state["uniform"], dtype=torch.int64)
        return self._next_frame(state, prompt, 0, frame, tokens)

    def selm_step(self, state: State) -> Tensors:
        frame, tokens = state["frame"], state["tokens"]
        previous = self.model.codebooks(_at_frame(tokens, frame - 1))
        return self._next_frame(
            state, previous, self.chunking.mel_frames + 1 + frame, frame, tokens
        )

    def _next_frame(
        self, state: State, x: Tensor, offset: Tensor | int, frame: Tensor, tokens: Tensor
    ) -> Tensors:
        memory = RingPass(self.selm_ring, state, x.shape[1], offset, SELM_PADDING)
        logits = self.model.token_logits(self.model.selm(x, memory, LAST))
        uniform = _at_frame(state["uniform"], frame)
        drawn = sample(logits, uniform, state["top_k"], self.model.config.top_k)
        here = torch.arange(tokens.shape[1], device=frame.device)[:, None] == frame[:, None, None]
        tokens = torch.where(here, drawn, tokens)
        return {"logits": logits, "tokens": tokens, "frame": frame + 1, **memory.updates}

    def arlm(self, state: State) -> Tensors:
        block = self.model.arlm_block(state["context"], state["tokens"])
        memory = RingPass(self.arlm_ring, state, block.shape[1])
        latents = self.model.arlm(block, memory, self.model.codec.latent_places(self.chunking))
        # Once the ring is full only the block matters, so the count stays small for ever.
        position, blocks = state["position"] + 1, self.chunking.blocks
        return {
            "latents": latents,
            **if_active(state, "last_tokens", state["tokens"][:, -1:]),
            **if_active(state, "position", torch.where(position < 2 * blocks, position, blocks)),
            **memory.updates,
        }

    def codec(self, state: State, first: bool = False) -> Tensors:
        latents, updates = state["latents"], {}
        if self.rereads_latents:
            updates = if_active(state, "last_latents", latents)
            latents = latents if first else torch.cat([state["last_latents"], latents], 1)
        if self.generative:
            piece, loudness = self.model.codec(latents, state["mixture"], state["loudness"])
            updates |= if_active(state, "loudness", loudness)
        else:
            piece = self.model.codec(latents, state["spectrum"])
        settled, tail = piece.split([self.chunking.samples, DELAY_SAMPLES], 1)
        output = settled + F.pad(state["tail"], (0, self.chunking.samples - DELAY_SAMPLES))
        return {"output": output, **if_active(state, "tail", tail), **updates}

    def codec_first(self, state: State) -> Tensors:
        """A shape of its own, because padding in place of history would change the GroupNorms."""
        return self.codec(state, first=True)


def _at_frame(x: Tensor, frame: Tensor) -> Tensor:
    return x.gather(1, frame[:, None, None].expand(-1, 1, x.shape[2]))
