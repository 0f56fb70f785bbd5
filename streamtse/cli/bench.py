"""The `bench-rtf` command, which measures speed and stream capacity."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamtse.chunking import MAX_CONTEXT_SECONDS, Chunking
from streamtse.cli.command import (
    Command,
    check_chunk_or_offline,
    device_option,
    json_option,
    threads_option,
)
from streamtse.errors import SettingError
from streamtse.extras import install_command
from streamtse.io.files import check_outputs, save_json
from streamtse.runtime.manifest import read_manifest

if TYPE_CHECKING:
    from streamtse.bench.rtf import Benchmark
    from streamtse.bench.timing import Method


@click.command("bench-rtf", cls=Command)
@click.argument("results", nargs=-1, type=Path)
@click.option(
    "--bundle", type=Path, help="A folder from export-engines.  [default: export --model]"
)
@click.option(
    "--model",
    help="The model to time; with --bundle, its checkpoint if moved.  [default: paper-random]",
)
@click.option(
    "--chunk", "sizes", type=int, multiple=True, help="Chunk length in ms; repeat to sweep."
)
@click.option(
    "--count",
    type=click.IntRange(1, 1_000_000),
    help="Chunks to time.  [default: 100, or 5 recordings offline]",
)
@click.option("--offline", is_flag=True, help="Time whole recordings of LauraTSE or GenTSE.")
@click.option("--paced", is_flag=True, help="Feed chunks at real time, not back to back.")
@click.option(
    "--streams", is_flag=True, help="Find the most live streams that keep their deadlines."
)
@click.option("--url", help="With --streams, test a running `streamtse serve` at this address.")
@click.option("--baseline/--no-baseline", default=True, help="Also time PyTorch.  [default: on]")
@click.option("--all-baselines", is_flag=True, help="Add torch.compile and an FP32 ONNX bundle.")
@click.option("--no-engines", is_flag=True, help="Export --model with --backend torch.")
@json_option
@click.option("--compare", is_flag=True, help="Compare saved RESULTS with the paper's.")
@click.option(
    "--plot",
    type=Path,
    default="rtf.png",
    help="The picture that --compare writes.",
    show_default=True,
)
@device_option
@threads_option
def bench_rtf(
    results: tuple[Path, ...],
    bundle: Path | None,
    model: str | None,
    sizes: tuple[int, ...],
    count: int | None,
    offline: bool,
    paced: bool,
    baseline: bool,
    no_engines: bool,
    all_baselines: bool,
    json_file: Path | None,
    streams: bool,
    url: str | None,
    compare: bool,
    plot: Path,
    device: str,
    threads: int | None,
) -> None:
    """Time a bundle from samples in to samples out, and compare it with PyTorch."""
    if compare != bool(results):
        raise SettingError("Name a bundle with --bundle, or saved results with --compare FILE...")
    if compare:
        check_outputs([plot], results)
        _compare(results, plot)
        return
    if json_file and json_file.is_file():
        # The baseline also reads the checkpoint that the bundle was exported from.
        check_outputs([json_file], [bundle, model, bundle and read_manifest(bundle).model])
    if bundle and (sizes or offline or no_engines):
        raise SettingError("--chunk, --offline and --no-engines need --model. Leave out --bundle.")
    check_chunk_or_offline(offline, bool(sizes))
    if streams or url:
        if sizes[1:] or offline or no_engines or (url and (bundle or model or sizes)):
            raise SettingError("--streams takes one of --url, --bundle, or --model with a --chunk.")
        save_json(_capacity(bundle, model, sizes, url, count, device, threads), json_file)
        return
    if all_baselines and (no_engines or not baseline):
        raise SettingError(
            "--all-baselines adds to a bundle's baseline. Leave out --no-baseline and --no-engines."
        )
    if baseline and not importlib.util.find_spec("torch"):
        raise SettingError(
            f"The baseline needs torch. Add --no-baseline, or run: {install_command('export')}"
        )
    for chunk_ms in sizes:
        Chunking(chunk_ms, MAX_CONTEXT_SECONDS)
    from streamtse.bench.timing import Method
    from streamtse.isolation import isolated

    method, runs = Method(count, paced, threads, baseline, all_baselines), []
    for size in sizes or [None if offline else 560]:
        job = (bundle, model, size, device, no_engines, method)
        # A sweep uses a new process for each run, so that peak memory is measured separately.
        run = isolated("a benchmark", _run, *job) if len(sizes) > 1 else _run(*job)
        click.echo(run.text() + "\n" if len(sizes) > 1 else run.text())
        runs.append(run.as_json())
    save_json(runs if len(runs) > 1 else runs[0], json_file)


def _capacity(
    bundle: Path | None,
    model: str | None,
    sizes: tuple[int, ...],
    url: str | None,
    count: int | None,
    device: str,
    threads: int | None,
) -> dict[str, Any]:
    from streamtse.bench.capacity import find_capacity, in_process, through_server
    from streamtse.cli.default_bundle import bundle_or_default
    from streamtse.runtime.extractor import DEFAULT_MAX_STREAMS, Extractor

    if url:
        return {"url": url} | find_capacity(through_server(url), count, click.echo)
    chunk_ms, model = (*sizes, 560)[0], model or "paper-random"
    backend = bundle_or_default(bundle, model, device, threads, chunk_ms, DEFAULT_MAX_STREAMS)
    manifest = backend.manifest
    click.echo(f"{manifest.model}, {manifest.precision}, {manifest.cut}: {backend.description}")
    facts = {
        "model": manifest.model,
        "precision": manifest.precision,
        "backend": backend.description,
    }
    return facts | find_capacity(in_process(Extractor.from_backend(backend)), count, click.echo)


def _run(
    bundle: Path | None,
    model: str | None,
    chunk_ms: int | None,
    device: str,
    no_engines: bool,
    method: "Method",
) -> "Benchmark":
    from streamtse.bench.rtf import benchmark
    from streamtse.cli.default_bundle import bundle_or_default

    name = model or ("paper-random" if chunk_ms else "lauratse-random")
    kind = "torch" if no_engines else None
    backend = bundle_or_default(bundle, name, device, method.threads, chunk_ms, backend=kind)
    return benchmark(backend, method, model)


def _compare(paths: tuple[Path, ...], picture: Path) -> None:
    from streamtse.bench import compare

    results = [result for path in paths for result in compare.read_results(path)] + compare.PAPER
    click.echo(compare.table(results))
    compare.plot(results, picture)
    click.echo(f"Drew {picture}")
