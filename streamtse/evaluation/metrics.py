"""The paper's measures, each from its own published model."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import SettingError
from streamtse.pretrained import loading, pretrained
from streamtse.runtime.audio.samples import Samples

# Each measure as a part of a whole, so that a set's score is the sum of parts over that of wholes.
Scores = dict[str, tuple[float, float]]
WINDOW_SECONDS = 30
# Whisper can loop on babble. This is about twice what quick speech needs.
MAX_TOKENS_PER_SECOND = 10
SPEECHBERT_DEPTH = 14 / 24  # SpeechBERTScore's layer of WavLM-Large


@dataclass(frozen=True)
class Models:
    """Names on Hugging Face, or folders."""

    whisper: str = "openai/whisper-base"
    language: str = "en"
    speaker_model: str = "microsoft/wavlm-base-plus-sv"
    speech_model: str = "microsoft/wavlm-large"
    device: str = "auto"

    def differs_for(self, measure: str) -> bool:
        keys = {"wer": ["whisper", "language"], "similarity": ["speaker_model"]}.get(measure, [])
        return any(getattr(self, key) != getattr(Models, key) for key in keys)


class Metric(Protocol):
    def target(self, clean: Samples) -> Any:
        """What outputs are set against. It is made once for all that share a target."""

    def score(self, output: Samples, target: Any) -> Scores: ...


class Unreferenced:
    def __init__(self, rate: Callable[[Samples], dict[str, float]]) -> None:
        self._rate = rate

    def target(self, clean: Samples) -> None:
        return None

    def score(self, output: Samples, target: None) -> Scores:
        return {name: (x, 1) for name, x in self._rate(output).items()}


def dnsmos(samples: Samples) -> dict[str, float]:
    from speechmos import dnsmos

    found = dnsmos.run(samples / max(np.abs(samples).max(), 1), SAMPLE_RATE)
    keys = {"SIG": "sig_mos", "BAK": "bak_mos", "OVL": "ovrl_mos"}
    return {f"DNSMOS {name}": float(found[key]) for name, key in keys.items()}


def nisqa(samples: Samples) -> dict[str, float]:
    import torch
    from torchmetrics.functional.audio.nisqa import non_intrusive_speech_quality_assessment as rate

    return {"NISQA": float(rate(torch.tensor(samples), SAMPLE_RATE)[0])}


def mos_scorer(name: str) -> Callable[[Samples], float]:
    """One opinion score for 16 kHz audio: ours by name, or the user's own as MODULE:FUNCTION."""
    if name in ("dnsmos", "nisqa"):
        rate, key = (dnsmos, "DNSMOS OVL") if name == "dnsmos" else (nisqa, "NISQA")
        load_metric(name, Models())  # so that it fails before training does
        return lambda samples: rate(samples)[key]
    module, _, function = name.partition(":")
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(
            f"Cannot load the scorer {name} ({error}). Name dnsmos, nisqa or MODULE:FUNCTION."
        ) from error


class _Pretrained:
    def __init__(self, kind: str, name: str, device: str) -> None:
        import torch
        import transformers

        device = device.replace("auto", "cuda") if torch.cuda.is_available() else "cpu"
        self._model = pretrained(kind, name).to(device)
        extractors = transformers.AutoFeatureExtractor
        self._features = extractors.from_pretrained(name, trust_remote_code=False)

    def _windows(self, samples: Samples) -> list[Any]:
        """Since attention's memory grows with the square of the length."""
        count = -(-len(samples) // (WINDOW_SECONDS * SAMPLE_RATE))
        return [self._inputs(x) for x in np.array_split(samples, count)]

    def _inputs(self, samples: Samples, **options: Any) -> Any:
        inputs = self._features(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", **options)
        return inputs.to(self._model.device)


class WordErrors(_Pretrained):
    """Against the same recogniser's text for the clean target, which mixing has cut short."""

    def __init__(self, models: Models) -> None:
        from transformers import AutoTokenizer

        super().__init__("AutoModelForSpeechSeq2Seq", models.whisper, models.device)
        self._tokenizer = AutoTokenizer.from_pretrained(models.whisper, trust_remote_code=False)
        multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        self._options = {"language": models.language, "task": "transcribe"} if multilingual else {}
        english = models.language.lower() in ("en", "english")
        self._normalise = getattr(self._tokenizer, "normalize" if english else "basic_normalize")

    def target(self, clean: Samples) -> str:
        seconds, options = len(clean) / SAMPLE_RATE, dict[str, Any](self._options)
        if seconds > WINDOW_SECONDS:
            inputs = self._inputs(clean, truncation=False, padding="longest")
            options["return_timestamps"] = True
        else:
            inputs = self._inputs(clean)
            options["max_new_tokens"] = round(MAX_TOKENS_PER_SECOND * (seconds + 1))
        tokens = self._model.generate(**inputs, **options)
        return self._normalise(self._tokenizer.decode(tokens[0], skip_special_tokens=True))

    def score(self, output: Samples, target: str) -> Scores:
        import jiwer

        found = jiwer.process_words(target, self.target(output))
        errors = found.substitutions + found.deletions + found.insertions
        return {"WER, %": (100 * errors, len(target.split()))}


class SpeakerSimilarity(_Pretrained):
    def __init__(self, models: Models) -> None:
        super().__init__("AutoModelForAudioXVector", models.speaker_model, models.device)

    def target(self, clean: Samples) -> Any:
        return sum(self._model(**x).embeddings for x in self._windows(clean))

    def score(self, output: Samples, target: Any) -> Scores:
        from torch.nn.functional import cosine_similarity

        return {"Speaker similarity": (float(cosine_similarity(self.target(output), target)), 1)}


class SpeechBert(_Pretrained):
    """SpeechBERTScore's precision: how near each output frame is to its nearest clean one."""

    def __init__(self, models: Models) -> None:
        super().__init__("AutoModel", models.speech_model, models.device)

    def target(self, clean: Samples) -> Any:
        import torch

        runs = (self._model(**x, output_hidden_states=True) for x in self._windows(clean))
        depth = round(self._model.config.num_hidden_layers * SPEECHBERT_DEPTH)
        frames = torch.cat([run.hidden_states[depth][0] for run in runs])
        return frames / frames.norm(dim=1, keepdim=True)

    def score(self, output: Samples, target: Any) -> Scores:
        return {"SpeechBERT": (float((self.target(output) @ target.T).amax(1).mean()), 1)}


JUDGES: dict[str, Callable[[Models], Metric]] = {
    "dnsmos": lambda _: Unreferenced(dnsmos),
    "wer": WordErrors,
    "similarity": SpeakerSimilarity,
    "nisqa": lambda _: Unreferenced(nisqa),
    "speechbert": SpeechBert,
}


def load_metric(name: str, models: Models) -> Metric:
    """Tried on a second of noise, so that a model that cannot be had fails now and not later."""
    noise = np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE).astype(np.float32)
    with loading(f"the model for {name}", "cpu,measures"):
        metric = JUDGES[name](models)
        metric.score(noise, metric.target(noise))
    return metric
