"""Fetches LauraTSE and its codec from Hugging Face."""

import os
from pathlib import Path

from filelock import FileLock

from streamtse.cache import user_cache, writable_cache
from streamtse.errors import CheckpointError

MODEL_REPOSITORY = "Beilong/LauraTSE"
CODEC_REPOSITORY = "alibaba-damo/audio_codec-encodec-zh_en-general-16k-nq32ds640-pytorch"
LICENCE = (
    "LauraTSE is licensed under CC BY-NC-SA 4.0: for non-commercial use only, with credit to its "
    "authors. That holds for what is made from its weights too. FunCodec is under the MIT licence."
)
# For each file that the import needs: its repository, and the suffixes that it may have.
SOURCES = {
    "checkpoint": (MODEL_REPOSITORY, (".pth", ".pt")),
    "config": (MODEL_REPOSITORY, (".yaml", ".yml")),
    "codec_checkpoint": (CODEC_REPOSITORY, (".pth", ".pt")),
    "codec_config": (CODEC_REPOSITORY, (".yaml", ".yml")),
}


def download(role: str) -> Path:
    """Download the file for a key of SOURCES. Its repository must list exactly one that fits."""
    from huggingface_hub import HfApi

    (repository, suffixes), hub = SOURCES[role], HfApi()
    cure = f"give a copy with `streamtse import lauratse --{role.replace('_', '-')} FILE`"
    try:
        names = [
            name for name in hub.list_repo_files(repository) if name.lower().endswith(suffixes)
        ]
        if len(names) == 1:
            return Path(hub.hf_hub_download(repository, names[0]))
    except Exception as error:  # from the client, or from the HTTP library under it
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        on_disk = isinstance(error, OSError) and error.filename
        check = "Set HF_HOME to a writable folder" if on_disk else "Check the network"
        raise CheckpointError(
            f"Cannot download from {repository} ({cause}). {check}, or {cure}."
        ) from error
    found = (
        f"several {suffixes[0]} files ({', '.join(names)})" if names else f"no {suffixes[0]} file"
    )
    raise CheckpointError(f"{repository} lists {found}. Choose one, and {cure}.")


def released_lauratse() -> Path:
    """Return the path of LauraTSE's checkpoint, downloading and importing it on first use."""
    from streamtse.model.checkpoints.files import save_checkpoint
    from streamtse.model.checkpoints.upstream import UpstreamFiles, import_lauratse

    name = "lauratse.safetensors"
    if (cache := user_cache()) and os.access(cache / name, os.R_OK):
        return cache / name  # no lock is taken, as the cache may be read-only in a container
    path = writable_cache() / name
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            save_checkpoint(import_lauratse(UpstreamFiles(*map(download, SOURCES))), path)
    return path
