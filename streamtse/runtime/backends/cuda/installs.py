"""Which of the package's extras suits a card and its driver."""

from contextlib import suppress

from streamtse.errors import BackendError
from streamtse.extras import install_command
from streamtse.runtime.backends.cuda.device import Device

VOLTA = "sm70"
RTX_ARCHITECTURES = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")
FIRST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA


def extra_for(gpu: str, cuda: int = max(FIRST_DRIVER)) -> str:
    """Return the extra with a TensorRT for the architecture `gpu`, and for a driver's CUDA."""
    if gpu == VOLTA:
        return "v100"
    extra = "gpu" if gpu in RTX_ARCHITECTURES else "tensorrt"
    return extra if cuda >= max(FIRST_DRIVER) else f"{extra}-cu12"


def install_for(card: Device) -> str:
    """Return the command that installs a TensorRT that this card and its driver can use."""
    return install_command(extra_for(card.architecture, card.cuda[0]))


def cuda_of(package: str) -> int | None:
    """Return the major version of CUDA that an installed TensorRT package was built for."""
    from importlib import metadata  # slow to import

    for major in FIRST_DRIVER:
        with suppress(metadata.PackageNotFoundError):
            metadata.version(f"{package}_cu{major}_libs")
            return major
    return None


def require_driver(card: Device, library: str, cuda: int | None) -> None:
    """Refuse a library that was built for a later `cuda` than the card's driver has."""
    if cuda in FIRST_DRIVER and cuda > card.cuda[0]:
        raise BackendError(
            f"{library} is built for CUDA {cuda}, but the NVIDIA driver has CUDA "
            f"{card.cuda[0]}.{card.cuda[1]}. Upgrade the driver to {FIRST_DRIVER[cuda]} or "
            f"later, or uninstall {library} and run: {install_for(card)}"
        )
