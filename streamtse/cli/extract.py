"""`streamtse extract`"""

import sys
from pathlib import Path

import click

from streamtse.cli.command import Command, bundle_option, device_option, threads_option
from streamtse.errors import SettingError


@click.command(cls=Command)
@click.argument("mixture", type=Path)
@click.option(
    "--reference",
    type=Path,
    help="About 5 s of the person alone; or a folder or .scp list of them.",
)
@click.option(
    "-o",
    "--output",
    type=Path,
    required=True,
    help="A .wav, .flac, .ogg, .opus or .mp3; for a batch, a folder.",
)
@bundle_option
@click.option("--seed", type=click.IntRange(0), default=0, help="For the tokens that are drawn.")
@click.option("--top-k", type=int, help="1 is greedy.  [default: the model's own]")
@click.option("--as-published", is_flag=True, help="LauraTSE's own length, reference and level.")
@device_option
@threads_option
def extract(
    mixture: Path, reference: Path | None, output: Path, bundle: Path | None, seed: int,
    top_k: int | None, as_published: bool, device: str, threads: int | None,
) -> None:  # fmt: skip
    """Write the reference speaker's voice in MIXTURE: a file, folder, CSV or Kaldi .scp list."""
    from tqdm import tqdm

    from streamtse.batch.jobs import is_batch, read_jobs
    from streamtse.batch.one_file import FileExtractor, Options
    from streamtse.batch.run import run_batch
    from streamtse.cli.default_bundle import starter_or

    if as_published and not bundle:
        raise SettingError("--as-published needs the --bundle from `export-engines --offline`.")
    options = Options(seed, top_k, as_published)
    extract_file = FileExtractor(lambda: starter_or(bundle, device, threads), options)
    if not is_batch(mixture):
        if reference is None:
            raise SettingError("Name the voice with --reference: about 5 s of the person alone.")
        extract_file(mixture, reference, output)
        click.echo(f"Wrote {output} with the model {extract_file.load().backend.manifest.model}.")
        return
    jobs = read_jobs(mixture, reference, output)
    counts = run_batch(jobs, output, extract_file, lambda x: tqdm.write(f"Failed: {x}", sys.stderr))
    click.echo(
        f"{output}: {counts['written']} written, {counts['skipped']} already done, "
        f"{counts['failed']} failed."
    )
    sys.exit(int(counts["failed"] > 0))
