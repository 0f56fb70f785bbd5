"""Streams one file into another, in memory that does not grow with its length."""

from pathlib import Path

from tqdm import tqdm

from streamtse.audio import AudioFile, audio_writer, read_voice
from streamtse.cli.default_bundle import starter_or
from streamtse.errors import AudioError


def extract_file(
    mixture: Path,
    reference: Path,
    output: Path,
    bundle: Path | None,
    device: str,
    threads: int | None,
) -> str:
    """Return the model's name. The files are checked first, as a first export takes a while."""
    voice = read_voice(reference)
    with AudioFile(mixture) as source:
        if not source.frames:
            raise AudioError(f"{mixture} holds no samples. Check how it was recorded or saved.")
        if output.exists() and any(map(output.samefile, (mixture, reference))):
            raise AudioError(f"{output} is one of the inputs. Name another output file.")
        with audio_writer(output, source.samplerate, source.subtype) as write:
            extractor = starter_or(bundle, device, threads)
            seconds = -(-source.frames // source.samplerate)
            with extractor.open(voice, source.samplerate) as stream:
                for piece in tqdm(source.pieces(), "Extracting", seconds, unit="s", disable=None):
                    write(stream.push(piece))
                write(stream.flush())
    return extractor.backend.manifest.model
