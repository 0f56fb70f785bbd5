"""Turns a folder, a CSV or a pair of Kaldi lists into jobs, each with an output of its own."""

import hashlib
import mimetypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from streamtse.audio import FORMATS, RECORDINGS, visible_files
from streamtse.errors import SettingError
from streamtse.io.tables import SURPLUS, read_lines, read_table, with_slashes

TABLES, KALDI = (".csv", ".tsv"), ".scp"
# Libri2Mix's metadata uses these names for our columns.
COLUMN_ALIASES = {"mixture_path": "mixture", "reference_path": "reference", "mixture_id": "id"}


class Job(NamedTuple):
    """One mixture to extract from, with its reference and the name of its output."""

    mixture: Path
    reference: Path
    output: str  # relative to the output folder


class Fault(NamedTuple):
    """A list entry that cannot become a job. It is reported, and the other jobs still run."""

    message: str


def is_batch(path: Path) -> bool:
    """Return whether a path is a folder or a list, and not a single recording."""
    return path.is_dir() or path.suffix.lower() in (*TABLES, KALDI)


def read_jobs(source: Path, reference: Path | None, output: Path) -> list[Job | Fault]:
    """Return the jobs for a folder or list, without duplicates and with distinct output names."""
    if reference and not reference.exists():
        raise SettingError(f"There is no file {reference}. Check the path.")
    if source.suffix.lower() in TABLES and not source.is_dir():
        entries = _from_table(source, reference)
    elif reference is None:
        raise SettingError("Name the voice with --reference: one file, a folder or an .scp list.")
    elif source.is_dir():
        entries = _from_folder(source, reference, output)
    else:
        entries = _from_kaldi(source, reference)
    return _with_distinct_outputs(list(dict.fromkeys(entries)), output)


def jobs_for_each_person(
    source: Path, references: Sequence[Path], output: Path
) -> list[Job | Fault]:
    """Return a job for each mixture and each reference. Outputs are named MIXTURE__REFERENCE."""
    if output.is_file() or (output.suffix.lower() in FORMATS and not output.is_dir()):
        raise SettingError("Each --reference gets a file of its own. Name a folder with -o.")
    if source.suffix.lower() in TABLES and not source.is_dir():
        raise SettingError("A table takes one --reference. Give it a row for each person.")
    for path in (source, *references):
        if not path.exists():
            raise SettingError(f"There is no file {path}. Check the path.")
    entries: list[Job | Fault] = []
    for reference in references:
        voice = _one_voice(reference, source)
        if is_batch(source):
            entries += read_jobs(source, voice, output)
        else:
            entries += [Job(source, voice, *_output_names([Path(source.name)]).values())]

    def named(job: Job) -> Job:
        name = Path(job.output)
        return job._replace(output=str(name.with_stem(f"{name.stem}__{job.reference.stem}")))

    entries = [named(x) if isinstance(x, Job) else x for x in dict.fromkeys(entries)]
    return _with_distinct_outputs(entries, output)


def _one_voice(reference: Path, source: Path) -> Path:
    if is_batch(reference):
        raise SettingError(f"{reference} cannot be paired with {source}. Give one audio file.")
    return reference


def _from_folder(folder: Path, reference: Path, output: Path) -> list[Job | Fault]:
    """Make a job for each recording. In a folder of references, match them by relative path."""
    if output.resolve() in (folder.resolve(), reference.resolve()):
        raise SettingError(f"{output} holds the inputs. Name another output folder.")
    inside = [x.resolve() for x in (output, reference) if folder.resolve() in x.resolve().parents]
    files = [x for x in visible_files(folder) if not any(map(x.resolve().is_relative_to, inside))]
    mixtures = [path for path in files if path.suffix.lower() in RECORDINGS]
    if not mixtures:
        raise SettingError(f"{folder} holds no audio or video files. Check the path.")
    entries: list[Job | Fault] = [
        Fault(f"{path} is not in a format that a folder may hold. Convert it with ffmpeg.")
        for path in files
        if path.suffix.lower() not in RECORDINGS and _is_recording(path)
    ]
    outputs = _output_names([path.relative_to(folder) for path in mixtures])
    if not reference.is_dir():
        voice = _one_voice(reference, folder)
        return entries + [Job(folder / name, voice, output) for name, output in outputs.items()]
    voices = defaultdict(list)
    for path in visible_files(reference):
        if path.suffix.lower() in (*RECORDINGS, ".voice"):
            voices[path.relative_to(reference).with_suffix("")].append(path)
    for name, output_name in outputs.items():
        found = voices[name.with_suffix("")]
        # Prefer audio, since a video is often kept next to the audio that was taken from it.
        found = [x for x in found if x.suffix.lower() in (*FORMATS, ".voice")] or found
        wanted = f"{reference / name.with_suffix('')}.*"
        entries.append(
            Job(folder / name, found[0], output_name)
            if len(found) == 1
            else Fault(f"{folder / name} has {len(found)} references. Give it one, as {wanted}.")
        )
    return entries


def _output_names(mixtures: list[Path]) -> dict[Path, str]:
    """Name each output after its mixture.

    If we cannot write the mixture's format, a.m4a becomes a.wav, or a.m4a.wav if another mixture is
    also called a.
    """
    stems = Counter(str(path.with_suffix("")).casefold() for path in mixtures)

    def name(path: Path) -> str:
        if path.suffix.lower() in FORMATS:
            return str(path)
        stem = str(path.with_suffix(""))
        return f"{stem if stems[stem.casefold()] == 1 else path}.wav"

    return {path: name(path) for path in mixtures}


def _is_recording(path: Path) -> bool:
    return (mimetypes.guess_type(path.name)[0] or "").startswith(("audio/", "video/"))


def _from_table(path: Path, reference: Path | None) -> list[Job | Fault]:
    """Make a job for each row. Paths are relative to the table, and `reference` is the default."""
    required = ("mixture",) if reference else ("mixture", "reference")
    default = reference and _one_voice(reference, path)
    entries: list[Job | Fault] = []
    for line, cells in read_table(path, required, ("id", "reference"), COLUMN_ALIASES):
        voice = path.parent / cells["reference"] if cells.get("reference") else default
        if SURPLUS in cells or not (cells["mixture"] and voice):
            lacking = f"Line {line} of {path} lacks a mixture or reference. Add it."
            entries.append(Fault(cells.get(SURPLUS, lacking)))
            continue
        mixture = path.parent / cells["mixture"]
        entries.append(
            Job(mixture, voice, _file_name(cells.get("id") or f"{mixture.stem}__{voice.stem}"))
        )
    return entries


def _from_kaldi(path: Path, reference: Path) -> list[Job | Fault]:
    """Make a job for each key. As in Kaldi, paths are relative to the working directory."""
    voices = _read_kaldi(reference) if reference.suffix.lower() == KALDI else None
    entries: list[Job | Fault] = []
    for key, mixture in _read_kaldi(path).items():
        missing = Fault(f"{key} is not in {reference}. Add its reference there.")
        voice = _one_voice(reference, path) if voices is None else voices.get(key, missing)
        if isinstance(mixture, Path) and isinstance(voice, Path):
            entries.append(Job(mixture, voice, _file_name(key)))
        else:
            entries += [entry for entry in (mixture, voice) if isinstance(entry, Fault)][:1]
    return entries


def _read_kaldi(path: Path) -> dict[str, Path | Fault]:
    entries: dict[str, Path | Fault] = {}
    for line in filter(None, map(str.strip, read_lines(path))):
        key, target = [*line.split(None, 1), ""][:2]
        if key in entries:
            entries[key] = Fault(f"{key} is in {path} twice. Give each line a key of its own.")
        elif target.endswith("|") or target.startswith("|"):
            entries[key] = Fault(f"{key} in {path} is a command, which is never run. Name a file.")
        elif target:
            entries[key] = Path(with_slashes(target, Path()))
        else:
            entries[key] = Fault(f"{key} in {path} has no file. Add it.")
    if not entries:
        raise SettingError(f"{path} is empty. Give it a line `KEY FILE` for each recording.")
    return entries


def _file_name(key: str) -> str:
    """Turn a key into a safe file name, so that it cannot point outside the output folder."""
    return re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|]', "_", key.removesuffix(".wav")) + ".wav"


def inputs_of(job: Job, output: Path) -> list[str]:
    """Return a job's input paths relative to the output folder, so that both can move together."""
    return [
        os.path.relpath(path.resolve(), output.resolve()) for path in (job.mixture, job.reference)
    ]


def _with_distinct_outputs(entries: list[Job | Fault], output: Path) -> list[Job | Fault]:
    """Add a hash of the inputs to each output name that clashes with another, ignoring case."""
    uses = Counter(job.output.casefold() for job in entries if isinstance(job, Job))

    def tagged(job: Job) -> Job:
        tag = hashlib.sha256(ascii(inputs_of(job, output)).encode())
        name = Path(job.output)
        return job._replace(output=str(name.with_stem(f"{name.stem}-{tag.hexdigest()[:8]}")))

    return [
        tagged(x) if isinstance(x, Job) and uses[x.output.casefold()] > 1 else x for x in entries
    ]
