"""What the commands share: common options, one-line errors, and clean-up on signals."""

import errno
import signal
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from streamtse.errors import SettingError, StreamTSEError
from streamtse.extras import CPU_TORCH, install_command
from streamtse.runtime.backends.registry import thread_count

EXTRAS = {
    "onnxruntime": "cpu",
    "transformers": "gentse",
    **dict.fromkeys(["torch", "onnx_ir", "onnxscript", "safetensors"], "export"),
    **dict.fromkeys(["huggingface_hub", "yaml"], "export"),
    **dict.fromkeys(["fast_bss_eval", "matplotlib", "psutil", "scipy"], "eval"),
    **dict.fromkeys(["accelerate", "tensorboard"], "train"),
    **dict.fromkeys(["librosa", "speechmos", "torchmetrics"], "measures"),
    **dict.fromkeys(
        ["prometheus_client", "pydantic", "starlette", "uvicorn", "websockets"], "serve"
    ),
}


class Command(click.Command):
    """A click command that reports expected errors in one line, without a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse a file or name option that is given twice, as click would drop the first."""
        given = [] if ctx.resilient_parsing else self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            is_name = option.type is click.STRING or option.type.name == "Path"
            if is_name and not option.multiple and given.count(option) > 1:
                raise click.ClickException(
                    f"{option.opts[-1]} was given {given.count(option)} times, but takes one "
                    "value. Give it once, and run the command again for each other value."
                )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and turn each error that the user can fix into a short message."""
        try:
            with _exit_on_signals(), warnings.catch_warnings():
                warnings.showwarning = lambda text, *_: click.echo(f"Warning: {text}", err=True)
                return super().invoke(ctx)
        except StreamTSEError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # The reader closed the pipe, and click exits quietly for that.
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = "Free some space" if is_full else "Check the path and its permissions"
            raise click.ClickException(f"{error}. {advice}.") from error
        except ModuleNotFoundError as error:
            if error.name not in EXTRAS:
                raise
            for_training = self.name == "train" and error.name in ("pydantic", "scipy")
            extra = "train" if for_training else EXTRAS[error.name]
            message = f"This needs {error.name}. Run: {install_command(extra)}"
            if error.name == "torch":
                message += f"  (For a far smaller PyTorch, with no CUDA, first run: {CPU_TORCH})"
            raise click.ClickException(message) from error


def _exit_on_signals() -> ExitStack:
    """Raise SystemExit on SIGTERM and SIGHUP, so that scratch files are removed.

    Closing the returned stack restores the previous handlers.
    """
    handlers = ExitStack()
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP, and nohup ignores it.
        if number and signal.getsignal(number) != signal.SIG_IGN:
            previous = signal.signal(number, lambda received, _: sys.exit(128 + received))
            handlers.callback(signal.signal, number, previous)
    return handlers


def check_chunk_or_offline(offline: bool, chunk_given: bool) -> None:
    """Refuse `--offline` together with `--chunk`."""
    if offline and chunk_given:
        raise SettingError("An offline bundle has no chunks. Leave out --chunk or --offline.")


def limit_torch_threads(threads: int | None) -> None:
    """Apply `--threads` to PyTorch. Without it, PyTorch's own count is only lowered."""
    count = thread_count(threads)
    import torch

    torch.set_num_threads(count if threads else min(count, torch.get_num_threads()))


def default_model(offline: bool) -> str:
    """Return the name of the model to use when `--model` is not given."""
    return "lauratse" if offline else "starter"


bundle_option = click.option(
    "--bundle", type=Path, help="A folder from export-engines.  [default: the starter model]"
)
chunk_option = click.option(
    "--chunk",
    type=int,
    help="Milliseconds in a chunk. The starter ships for 80, 160 and 560.  "
    "[default: the bundle's, or 560]",
)
threads_option = click.option(
    "--threads", type=int, help="CPU threads.  [default: the cores, at most 4]"
)
device_option = click.option(
    "--device", default="auto", help="cpu, cuda or cuda:N.  [default: the bundle's own]"
)
json_option = click.option("--json", "json_file", type=Path, help="Also save the results here.")
source_model_option = click.option(
    "--model", help="The bundle's checkpoint, if it has moved since the export."
)
