"""The quality metrics of StarTSE's paper that need a pretrained model."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from streamtse.chunking import SAMPLE_RATE
from streamtse.errors import SettingError
from streamtse.pretrained import loading, pretrained
from streamtse.runtime.audio.samples import Samples

# A (numerator, denominator) pair for each metric, such as word errors and words. A data set's score
# is the sum of the numerators divided by the sum of the denominators.
Scores = dict[str, tuple[float, float]]
WINDOW_SECONDS = 30
# Whisper can loop on babble. This is about twice what quick speech needs.
MAX_TOKENS_PER_SECOND = 10
SPEECHBERT_DEPTH = 14 / 24  # SpeechBERTScore's layer of WavLM-Large


@dataclass(frozen=True)
class Models:
    """The pretrained models that the metrics use, as Hugging Face names or local folders."""

    whisper: str = "openai/whisper-base"
    language: str = "en"
    speaker_model: str = "microsoft/wavlm-base-plus-sv"
    speech_model: str = "microsoft/wavlm-large"
    device: str = "auto"

    def differs_for(self, measure: str) -> bool:
        """Return whether the user chose another model or language for this metric."""
        keys = {"wer": ["whisper", "language"], "similarity": ["speaker_model"]}.get(measure, [])
        return any(getattr(self, key) != getattr(Models, key) for key in keys)


class Metric(Protocol):
    """Scores an extracted signal against the clean target."""

    def target(self, clean: Samples) -> Any:
        """Compute what `score` needs from the clean target, once for all the systems."""

    def score(self, output: Samples, target: Any) -> Scores:
        """Score an output, given the result of `target`."""


class NonIntrusive:
    """A metric that rates the output alone, and needs no clean target."""

    def __init__(self, rate: Callable[[Samples], dict[str, float]]) -> None:
        self._rate = rate

    def target(self, clean: Samples) -> None:
        """Return None, as the clean target is not used."""

    def score(self, output: Samples, target: None) -> Scores:
        """Rate the output."""
        return {name: (x, 1) for name, x in self._rate(output).items()}


def dnsmos(samples: Samples) -> dict[str, float]:
    """Return DNSMOS's predicted opinion scores for speech, background and overall quality."""
    from speechmos import dnsmos

    found = dnsmos.run(samples / max(np.abs(samples).max(), 1), SAMPLE_RATE)
    keys = {"SIG": "sig_mos", "BAK": "bak_mos", "OVL": "ovrl_mos"}
    return {f"DNSMOS {name}": float(found[key]) for name, key in keys.items()}


def nisqa(samples: Samples) -> dict[str, float]:
    """Return NISQA's predicted opinion score for overall quality."""
    import torch
    from torchmetrics.functional.audio.nisqa import non_intrusive_speech_quality_assessment as rate

    return {"NISQA": float(rate(torch.tensor(samples), SAMPLE_RATE)[0])}


def mos_scorer(name: str) -> Callable[[Samples], float]:
    """Return a function that gives 16 kHz audio one opinion score.

    `name` is dnsmos, nisqa, or the user's own function as MODULE:FUNCTION.
    """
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
        """Split audio into model inputs, since attention's memory is quadratic in the length."""
        count = -(-len(samples) // (WINDOW_SECONDS * SAMPLE_RATE))
        return [self._inputs(x) for x in np.array_split(samples, count)]

    def _inputs(self, samples: Samples, **options: Any) -> Any:
        inputs = self._features(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", **options)
        return inputs.to(self._model.device)


class WordErrors(_Pretrained):
    """Word error rate (WER) against the same recogniser's transcript of the clean target.

    A corpus's own transcript would not match, because mixing cuts the target short.
    """

    def __init__(self, models: Models) -> None:
        from transformers import AutoTokenizer

        super().__init__("AutoModelForSpeechSeq2Seq", models.whisper, models.device)
        self._tokenizer = AutoTokenizer.from_pretrained(models.whisper, trust_remote_code=False)
        multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        self._options = {"language": models.language, "task": "transcribe"} if multilingual else {}
        english = models.language.lower() in ("en", "english")
        self._normalise = getattr(self._tokenizer, "normalize" if english else "basic_normalize")

    def target(self, clean: Samples) -> str:
        """Transcribe audio, and normalise the text."""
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
        """Count the word errors in the output's transcript, and the words in the target's."""
        import jiwer

        found = jiwer.process_words(target, self.target(output))
        errors = found.substitutions + found.deletions + found.insertions
        return {"WER, %": (100 * errors, len(target.split()))}


class SpeakerSimilarity(_Pretrained):
    """The cosine similarity between the speaker embeddings of the output and the target."""

    def __init__(self, models: Models) -> None:
        super().__init__("AutoModelForAudioXVector", models.speaker_model, models.device)

    def target(self, clean: Samples) -> Any:
        """Return the audio's speaker embedding, of shape [1, width]."""
        return sum(self._model(**x).embeddings for x in self._windows(clean))

    def score(self, output: Samples, target: Any) -> Scores:
        """Compare the output's embedding with the target's."""
        from torch.nn.functional import cosine_similarity

        return {"Speaker similarity": (float(cosine_similarity(self.target(output), target)), 1)}


class SpeechBert(_Pretrained):
    """SpeechBERTScore's precision: how similar each output frame is to its nearest clean one."""

    def __init__(self, models: Models) -> None:
        super().__init__("AutoModel", models.speech_model, models.device)

    def target(self, clean: Samples) -> Any:
        """Return the audio's features, of shape [frames, width], each with unit length."""
        import torch

        runs = (self._model(**x, output_hidden_states=True) for x in self._windows(clean))
        depth = round(self._model.config.num_hidden_layers * SPEECHBERT_DEPTH)
        frames = torch.cat([run.hidden_states[depth][0] for run in runs])
        return frames / frames.norm(dim=1, keepdim=True)

    def score(self, output: Samples, target: Any) -> Scores:
        """Average each output frame's highest cosine similarity with a target frame."""
        return {"SpeechBERT": (float((self.target(output) @ target.T).amax(1).mean()), 1)}


METRICS: dict[str, Callable[[Models], Metric]] = {
    "dnsmos": lambda _: NonIntrusive(dnsmos),
    "wer": WordErrors,
    "similarity": SpeakerSimilarity,
    "nisqa": lambda _: NonIntrusive(nisqa),
    "speechbert": SpeechBert,
}


def load_metric(name: str, models: Models) -> Metric:
    """Load a metric, and try it on a second of noise so that a missing model fails early."""
    noise = np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE).astype(np.float32)
    with loading(f"the model for {name}", "cpu,measures"):
        metric = METRICS[name](models)
        metric.score(noise, metric.target(noise))
    return metric
