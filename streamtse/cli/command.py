"""What every command has in common: faults become one line, and a kill cleans up."""

import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import click

from streamtse.errors import SettingError, StreamTSEError

EXTRAS = {
    "onnxruntime": "cpu",
    "transformers": "gentse",
    **dict.fromkeys(["torch", "onnx_ir", "safetensors"], "export"),
    **dict.fromkeys(["huggingface_hub", "yaml"], "export"),
    **dict.fromkeys(["fast_bss_eval", "matplotlib", "psutil", "scipy"], "eval"),
    **dict.fromkeys(["accelerate", "tensorboard"], "train"),
    **dict.fromkeys(["librosa", "speechmos", "torchmetrics"], "measures"),
    **dict.fromkeys(
        ["prometheus_client", "pydantic", "starlette", "uvicorn", "websockets"], "serve"
    ),
}


class Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda text, *_: click.echo(f"Warning: {text}", err=True)
                return super().invoke(ctx)
        except StreamTSEError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # the reader has had enough, and click ends quietly
        except OSError as error:
            raise click.ClickException(f"{error}. Check the path and its permissions.") from error
        except ModuleNotFoundError as error:
            if error.name not in EXTRAS:
                raise
            extra = (
                "train" if (self.name, error.name) == ("train", "pydantic") else EXTRAS[error.name]
            )
            raise click.ClickException(
                f'This needs {error.name}. In streamtse\'s folder, run: pip install ".[{extra}]"'
            ) from error
        finally:
            signal.signal(signal.SIGTERM, previous)


def check_cut(offline: bool, chunk_given: bool) -> None:
    if offline and chunk_given:
        raise SettingError("An offline bundle has no chunks. Leave out --chunk or --offline.")


def default_model(offline: bool) -> str:
    return "lauratse" if offline else "starter"


bundle_option = click.option(
    "--bundle", type=Path, help="From export-engines.  [default: the starter model]"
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
