"""Runs a batch of jobs, and keeps a journal so that a rerun can skip those that are done."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from streamtse.batch.jobs import Fault, Job, inputs_of
from streamtse.batch.one_file import FileExtractor
from streamtse.errors import AudioError, BackendError, SettingError
from streamtse.io.files import identity, sha256, staged

JOURNAL = ".streamtse-journal"


class _Journal:
    """Records the inputs and settings that each output was made from.

    Entries are keyed by the output's name and hash, so a file that was edited or replaced has none.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._made: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError):  # a kill may have cut the line short
                self._made.update([json.loads(line)])

    def origin(self, name: str, file: Path) -> dict[str, Any]:
        """Return what a file was made from, or an empty dict if the journal does not know it."""
        return self._made.get(f"{name} {sha256(file)}", {})

    def note(self, name: str, file: Path, **origin: Any) -> None:
        """Record what a file was made from."""
        with self._path.open("a") as journal:
            print("\n" + json.dumps([f"{name} {sha256(file)}", origin]), end="", file=journal)


def run_batch(
    entries: list[Job | Fault], folder: Path, extract: FileExtractor, report: Callable[[str], None]
) -> Counter[str]:
    """Run every job, passing failures to `report`. Count those written, skipped and failed."""
    manifest, outcomes = extract.load().backend.manifest, Counter[str]()
    settings = [manifest.files, dataclasses.asdict(extract.options)]
    settings_hash = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
    jobs = [entry for entry in entries if isinstance(entry, Job)]
    input_ids = {identity(path) for job in jobs for path in (job.mixture, job.reference)}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / f"{JOURNAL}.lock", timeout=0):
            journal = _Journal(folder / JOURNAL)
            for entry in tqdm(entries, "Files", unit="file", disable=None):
                try:
                    if isinstance(entry, Fault):
                        raise AudioError(entry.message)
                    outcomes[_run(entry, folder, extract, journal, settings_hash, input_ids)] += 1
                except (AudioError, BackendError, OSError) as error:
                    report(str(error) if isinstance(entry, Fault) else f"{entry.output}: {error}")
                    outcomes["failed"] += 1
    except Timeout as error:
        raise SettingError(f"Another batch is writing to {folder}. Wait for it to end.") from error
    return outcomes


def _run(
    job: Job,
    folder: Path,
    extract: FileExtractor,
    journal: _Journal,
    settings: str,
    input_ids: set[Any],
) -> str:
    """Make one output, unless it is up to date. `input_ids` identifies the batch's input files."""
    output, paths = folder / job.output, (job.mixture, job.reference)
    inputs = inputs_of(job, folder)
    version = [settings, *([x.stat().st_size, x.stat().st_mtime_ns] for x in paths if x.is_file())]
    if output.exists():
        known = journal.origin(job.output, output)
        if known.get("inputs") != inputs:
            raise AudioError(
                f"{output} is there already, and was not made from these inputs. Move it away, or "
                "name another output folder."
            )
        if known["version"] == version:
            return "skipped"
        if identity(output) in input_ids:
            raise AudioError(f"{output} is one of the inputs. Name another output folder.")
    with staged(output) as draft:
        extract(job.mixture, job.reference, draft)
        # Record it before the file appears, so that a kill cannot leave it unrecorded.
        journal.note(job.output, draft, inputs=inputs, version=version)
    return "written"
