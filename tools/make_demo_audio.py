"""Remakes the demo's recordings with two public-domain Piper voices.

Needs `pip install piper-tts huggingface_hub`.
"""

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from streamtse.audio import read_model_rate
from streamtse.chunking import SAMPLE_RATE
from streamtse.evaluation.cases import mix
from streamtse.starter import DEMO_RECORDINGS

RMS = 0.05
SCRIPTS = {
    ("woman", "ljspeech"): (
        "This is how my voice sounds when nobody else is talking, so please remember it well.",
        "The morning train to the coast leaves at a quarter past nine, and if the weather holds, "
        "we should be walking along the harbour wall well before noon.",
    ),
    ("man", "john"): (
        "Here are a few seconds of me speaking on my own, which is all that you should need.",
        "Put the flour and the butter in a large bowl, rub them together until they look like "
        "crumbs, and then add just enough cold water to make a soft dough.",
    ),
}


def write_mixture() -> None:
    """Mix the two voices at equal loudness, for the README's example and the service's page."""
    woman, man = (read_model_rate(DEMO_RECORDINGS / f"{x}.ogg") for x in ("woman", "man"))
    woman, man = mix(woman, man, snr_db=0)
    soundfile.write(DEMO_RECORDINGS / "mixture.ogg", woman + man, SAMPLE_RATE)


def main() -> None:
    """Synthesise each voice's reference and speech, and overwrite the shipped recordings."""
    for (speaker, name), (reference, speech) in SCRIPTS.items():
        model = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
        files = (hf_hub_download("rhasspy/piper-voices", model + end) for end in ("", ".json"))
        voice = PiperVoice.load(*files)
        for stem, text in ((f"{speaker}-reference", reference), (speaker, speech)):
            samples = np.concatenate([part.audio_float_array for part in voice.synthesize(text)])
            samples = soxr.resample(samples, voice.config.sample_rate, SAMPLE_RATE)
            soundfile.write(
                DEMO_RECORDINGS / f"{stem}.ogg", samples * RMS / samples.std(), SAMPLE_RATE
            )
    write_mixture()


if __name__ == "__main__":
    main()
