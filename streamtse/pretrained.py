"""Loading a `transformers` model by name: whole, and without running its code."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamtse.errors import SettingError
from streamtse.extras import install_command

CAUSE_LENGTH = 160


def pretrained(kind: str, name: str) -> Any:
    """Load `name` as the `transformers` class `kind`. Raise if any of its weights are missing."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = getattr(transformers, kind).from_pretrained(
        name, output_loading_info=True, dtype=torch.float32, trust_remote_code=False
    )
    if missing := [key for key in report["missing_keys"] if "masked_spec_embed" not in key]:
        raise ValueError(f"{name} has no weights for {min(missing)}")
    return model.requires_grad_(False)


@contextmanager
def loading(what: str, extra: str) -> Iterator[None]:
    """Turn any failure to load `what` into an error of ours that names a cure."""
    try:
        yield
    except Exception as error:  # from a hub's client, or from any library under the model
        cause = textwrap.shorten(str(error) or type(error).__name__, CAUSE_LENGTH).rstrip(".")
        cure = (
            f"Run `{install_command(extra)}`"
            if isinstance(error, ImportError)
            else "Check its name and the network, and that HF_HOME or the home folder is writable"
        )
        raise SettingError(f"Cannot load {what} ({cause}). {cure}.") from error
