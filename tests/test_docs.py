"""The docs' shell examples work, and their links resolve.

Each of our commands is parsed against its real options. Those that `RUNNABLE` covers are also run,
on tiny models. test_integrations.py runs the Python examples.
"""

import json
import re
import shutil
import tarfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote

import click
import pytest
import soundfile
from click.testing import CliRunner
from serving import PCM, serving
from shell_examples import PAGES, Words, commands_on, our_arguments, split_commands
from support import MAN, REFERENCE, ROOT, WOMAN, weights_file

from streamtse import Extractor
from streamtse.cli.main import main
from streamtse.runtime.backends.registry import load_backend
from streamtse.runtime.manifest import read_manifest

FOREIGN_PROGRAMS = {
    *("cd", "curl", "export", "ffmpeg", "git", "make", "openssl", "source"),
    *("mypy", "pip", "polygraphy", "pytest", "python", "python3", "ruff"),
    "serve",  # Ray's
}
# An example is run if its command is here and it has no other options than these. The rest are
# only parsed: they need a GPU or a download, train at full size, or never exit. Three are too slow
# to run twice: test_bench.py runs `bench-width` and `--all-baselines`, and test_gentse.py runs
# `export-engines --offline`.
RUNNABLE = {
    "extract": {"--reference", "-o", "--bundle", "--rate"},
    "export-engines": {"--chunk", "--model", "-o"},
    "verify": {"--device", "--model", "--threads"},
    "evaluate": {"--bundle", "--model", "--chunk", "--json", "--plot"},
    "bench-rtf": {
        *("--bundle", "--json", "--paced", "--chunk", "--offline"),
        *("--streams", "--url", "--compare"),
    },
}
DOWNLOADED_MODELS = {"lauratse", "startse-mimi"}
STAND_INS = {
    "MIXTURE": "mix.wav",
    "VOICE": "alice.wav",
    "OUT": "out.wav",
    "BUNDLE": "bundle",
    "LIST": "list.csv",
    "MODEL": "tiny-random",
    "CHECKPOINT": "tiny-random",
    "*.json": "saved.json",
}
# These keep a run short. `--measure none` also keeps `evaluate` from downloading its models.
ADDED_OPTIONS = {
    "bench-rtf": ("--count", "1", "--threads", "1"),
    "evaluate": ("--measure", "none", "--threads", "1"),
    "export-engines": ("--precision", "fp32", "--gpu", "none"),
}

EXAMPLES = list(dict.fromkeys(words for page in PAGES for words in commands_on(page)))


def parse(arguments: Words) -> dict:
    """Return the values that click would pass to the command. Raise if it would refuse them."""
    context = click.Context(main)
    with suppress(click.exceptions.Exit):  # --help and --version end the parsing
        if arguments[0].startswith("-"):
            return main.make_context("streamtse", list(arguments)).params
        name, command, rest = main.resolve_command(context, list(arguments))
        return command.make_context(name, rest, context).params
    return {}


def check_example(words: Words) -> None:
    if (arguments := our_arguments(words)) is not None:
        parse(arguments)
        return
    assert Path(words[0]).name in FOREIGN_PROGRAMS, f"Add {words[0]} to FOREIGN_PROGRAMS."


def is_runnable(arguments: Words) -> bool:
    options = {word for word in arguments if re.match(r"--?\w", word)}
    has_rule = arguments[0] in RUNNABLE and options <= RUNNABLE[arguments[0]]
    return has_rule and DOWNLOADED_MODELS.isdisjoint(arguments)


TO_RUN = list(dict.fromkeys(filter(is_runnable, filter(None, map(our_arguments, EXAMPLES)))))


@pytest.mark.parametrize("words", EXAMPLES, ids=" ".join)
def test_each_example_parses_or_is_a_known_foreign_program(words):
    check_example(words)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("streamtse extract a.wav -o b.wav [--refrence c.wav]", "No such option"),
        ("ffmpeg -i a.mp4 - |\n  streamtse extract - --rate 8000", "Missing"),
        ("for x in 80 long; do export-engines --chunk $x; done", "not a valid integer"),
        ("A=b torchrun -m streamtse trian --speech x", "No such command"),
        ("make demo && stremtse demo", "FOREIGN_PROGRAMS"),
    ],
)
def test_a_wrong_example_is_caught(line, cause):
    with pytest.raises((click.UsageError, AssertionError)) as caught:
        for words in split_commands(line):
            check_example(words)
    assert cause in str(caught.value)


def test_every_rule_for_running_still_matches_an_example():
    assert {arguments[0] for arguments in TO_RUN} == set(RUNNABLE)


@pytest.fixture
def stand_ins(in_tmp_path, bundle, monkeypatch):
    """Fill the working folder with the files that the docs name, and make default models tiny."""
    recordings = {"mix": WOMAN + MAN, "meeting": WOMAN + MAN, "her": WOMAN, "him": MAN}
    for name, samples in (recordings | {"alice": REFERENCE}).items():
        soundfile.write(f"{name}.wav", samples[:32_000], 16_000)
    Path("streamtse").symlink_to(ROOT / "streamtse")  # the README starts in a clone
    Path("list.csv").write_text("target,interferer,reference,snr_db\nher.wav,him.wav,alice.wav,0\n")
    saved = {"model": "tiny", "precision": "fp32", "chunk_ms": 560, "hardware": "A CPU"}
    Path("saved.json").write_text(json.dumps(saved | {"runtime": {"rtf": 0.1}, "speedups": {}}))

    def tiny_bundle(folder, model, device, threads, chunk_ms=560, max_streams=None, backend=None):
        # One live bundle stands in for every chunk size, as each export takes many seconds.
        default = bundle() if chunk_ms else Path("stored/offline")
        return load_backend(folder or default, device, threads)

    def already_traced(model, chunking, target, plan, folder):
        shutil.copytree(traced, folder, dirs_exist_ok=True)
        return read_manifest(folder)

    # Tracing is skipped, but an example's export must still pass the parity check with its model.
    traced = bundle()
    monkeypatch.setattr("streamtse.export.bundle._write_graphs", already_traced)
    monkeypatch.setattr("streamtse.cli.default_bundle.bundle_or_default", tiny_bundle)
    monkeypatch.setattr("streamtse.cli.export.default_model", lambda offline: "tiny-random")
    monkeypatch.setattr("streamtse.bench.timing.OFFLINE_MS", 400)
    monkeypatch.setattr("streamtse.bench.capacity.PRECISION", 1e6)  # stop after one trial
    # A sweep's child processes would not see these replacements.
    monkeypatch.setattr("streamtse.isolation.isolated", lambda _, job, *inputs: job(*inputs))


@pytest.mark.parametrize("example", TO_RUN, ids=" ".join)
def test_an_example_runs_and_writes_what_it_names(example, stand_ins, bundle):
    command = example[0]
    arguments = [*(STAND_INS.get(word, word) for word in example), *ADDED_OPTIONS.get(command, ())]
    values = parse(tuple(arguments))
    for folder in filter(None, [values.get("bundle"), *values.get("bundles", ())]):
        folder.symlink_to(bundle())
    if (model := values.get("model")) and model.endswith(".safetensors"):
        Path(model).parent.mkdir(parents=True, exist_ok=True)
        weights_file(Path(model))
    if values.get("offline"):
        with tarfile.open(ROOT / "tests/data/format-1.tar.xz") as archive:
            archive.extractall("stored", filter="data")
        arguments += ["--model", "stored/lauratse.safetensors"]
    with ExitStack() as stack:
        if url := values.get("url"):
            extractor = Extractor(bundle(), threads=1, max_streams=2)
            arguments[arguments.index(url)] = stack.enter_context(serving(extractor))
        result = CliRunner().invoke(main, arguments, input=PCM, catch_exceptions=False)

    assert result.exit_code == 0, result.output
    assert result.stdout_bytes
    if values.get("json_file"):
        assert json.loads(values["json_file"].read_text())
    if values.get("plot") and (command == "evaluate" or values["compare"]):
        assert values["plot"].read_bytes().startswith(b"\x89PNG")
    if command == "export-engines":
        assert read_manifest(values["output"]).chunk_ms == values["chunk"]
    elif command == "extract" and values["output"] == Path("-"):
        assert len(result.stdout_bytes) == len(PCM)
    elif command == "extract":
        assert soundfile.info(values["output"]).frames == soundfile.info(values["mixture"]).frames


def prose_of(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page: Path) -> set[str]:
    """Return the anchors that GitHub gives to a page's headings."""
    anchors: set[str] = set()
    for heading in re.findall(r"^#+ +(.+)$", prose_of(page), re.MULTILINE):
        anchor = base = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{base}-{repeats}"
        anchors.add(anchor)
    return anchors


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        if re.match(r"\w+:", link):  # another site
            continue
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        needs_anchor = anchor and target.suffix == ".md"
        if not target.exists() or (needs_anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# It's here\n[a](#its-here) [`b`](page.md#gone) ![c](gone.png)\n")
    assert broken_links(page) == ["page.md#gone", "gone.png"]
