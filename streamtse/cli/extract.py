"""The `streamtse extract` command, for files, batches and pipes."""

import math
import sys
from pathlib import Path
from typing import Any

import click

from streamtse.cli.command import (
    Command,
    bundle_option,
    chunk_option,
    device_option,
    threads_option,
)
from streamtse.errors import SettingError
from streamtse.runtime.audio.packets import PCM_TYPES


@click.command(cls=Command)
@click.argument("mixture", type=Path)
@click.option(
    "--reference",
    "references",
    type=Path,
    multiple=True,
    help="About 5 s of the person alone; or a folder or .scp list of them. "
    "Repeat it to write one file for each person.",
)
@click.option(
    "-o",
    "--output",
    type=Path,
    required=True,
    help="A .wav, .flac, .ogg, .opus or .mp3; for a batch or several people, a folder.",
)
@bundle_option
@chunk_option
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed for sampling tokens.")
@click.option(
    "--top-k",
    type=int,
    help="Sample from the k likeliest tokens; 1 is greedy.  [default: the model's own]",
)
@click.option(
    "--as-published",
    is_flag=True,
    help="Follow LauraTSE's published procedure for length, reference and level.",
)
@click.option(
    "--channel",
    type=click.IntRange(0),
    help="The mixture's channel to use, from 0.  [default: mix all]",
)
@click.option(
    "--max-attenuation",
    type=click.FloatRange(0),
    default=math.inf,
    help="Turn other sounds down by this many dB at most.",
)
@click.option("--residual", is_flag=True, help="Keep everyone but the reference's speaker.")
@click.option(
    "--rate",
    type=int,
    help="The sample rate of raw PCM on standard input.  [default: 8000 for mulaw and alaw]",
)
@click.option("--channels", default=1, help="The channel count of raw PCM on standard input.")
@click.option(
    "--pcm",
    type=click.Choice(list(PCM_TYPES)),
    default="s16le",
    help="The sample format of raw PCM.",
)
@click.option(
    "--raw-reference", is_flag=True, help="The reference is raw PCM, in standard input's format."
)
@device_option
@threads_option
def extract(
    mixture: Path,
    references: tuple[Path, ...],
    output: Path,
    bundle: Path | None,
    chunk: int | None,
    seed: int,
    top_k: int | None,
    as_published: bool,
    channel: int | None,
    max_attenuation: float,
    residual: bool,
    rate: int | None,
    channels: int,
    pcm: Any,
    raw_reference: bool,
    device: str,
    threads: int | None,
) -> None:
    """Extract the reference speaker's voice from MIXTURE.

    MIXTURE is a file, a folder, a CSV or a Kaldi .scp list. As MIXTURE or as the output, - means
    raw PCM on standard input or output.
    """
    from tqdm import tqdm

    from streamtse.batch.jobs import is_batch, jobs_for_each_person, read_jobs
    from streamtse.batch.one_file import FileExtractor, Options
    from streamtse.batch.pipe import STANDARD, RawFormat, extract_piped
    from streamtse.batch.run import run_batch
    from streamtse.cli.default_bundle import starter_or
    from streamtse.runtime.extractor import Extractor

    if as_published and not bundle:
        raise SettingError("--as-published needs the --bundle from `export-engines --offline`.")
    piped = STANDARD in (mixture, output)
    if as_published and (piped or residual or channel is not None or max_attenuation < math.inf):
        raise SettingError("--as-published takes whole files as they are. Leave out the rest.")
    if (rate is not None or channels != 1 or raw_reference) and mixture != STANDARD:
        raise SettingError(
            "--rate, --channels and --raw-reference go with standard input. A file has its own "
            "format."
        )
    if pcm != "s16le" and not piped:
        raise SettingError("--pcm goes with standard input or output. A file has its own format.")
    reference, several = next(iter(references), None), len(references) > 1
    if piped and several:
        raise SettingError("A pipe carries one voice. Give one --reference, or use files.")
    if piped and is_batch(mixture):
        raise SettingError("A batch makes many files. Name a folder with -o.")
    options = Options(seed, top_k, as_published, channel, max_attenuation, residual)
    extract_file = FileExtractor(
        lambda: Extractor.from_backend(starter_or(bundle, device, threads, chunk)), options
    )
    if several:
        jobs = jobs_for_each_person(mixture, references, output)
    elif is_batch(mixture):
        jobs = read_jobs(mixture, reference, output)
    elif reference is None:
        raise SettingError("Name the voice with --reference: about 5 s of the person alone.")
    elif piped:
        raw = RawFormat(rate, channels, pcm, raw_reference)
        extract_piped(extract_file, mixture, reference, output, raw)
        return
    else:
        extract_file(mixture, reference, output)
        click.echo(f"Wrote {output} with the model {extract_file.load().backend.manifest.model}.")
        return
    counts = run_batch(jobs, output, extract_file, lambda x: tqdm.write(f"Failed: {x}", sys.stderr))
    click.echo(
        f"{output}: {counts['written']} written, {counts['skipped']} already done, "
        f"{counts['failed']} failed."
    )
    sys.exit(int(counts["failed"] > 0))
