"""Which torch.distributed backend to use."""

from dataclasses import dataclass

from hf_ddp_ext.errors import SetupError


@dataclass(frozen=True)
class Hardware:
    """What the choice of a backend depends on."""

    platform: str
    """As in sys.platform."""
    accelerator: str | None
    """A torch device type, or None when training on the CPU."""
    backends: frozenset[str]
    """Those of gloo, nccl and mpi that this build of torch has."""
    shared_gpu: bool = False


def choose(hardware: Hardware, requested: str | None) -> tuple[str | None, str]:
    """The backend and the reason for it. None leaves the choice to accelerate."""
    against_nccl = _why_not_nccl(hardware)
    if hardware.accelerator not in (None, "cuda", "mps"):
        default = None
        reason = f"accelerate chooses for {hardware.accelerator}"
    elif against_nccl:
        default = "gloo"
        reason = against_nccl
    else:
        default = "nccl"
        reason = "each rank has a GPU of its own"
    if requested is None:
        return default, reason

    problem = None
    if requested == "nccl":
        problem = against_nccl
    elif requested in ("gloo", "mpi"):
        problem = None if requested in hardware.backends else f"this build of torch has no {requested}"
    elif default is not None and requested not in ("ccl", "smddp") and ":" not in requested:
        problem = f"it is not a backend for {hardware.accelerator or 'CPU'} devices"
    if problem:
        instead = f"ddp_backend={default!r}, or leave it unset" if default else "ddp_backend=None"
        raise SetupError(f"ddp_backend={requested!r} cannot work here: {problem}. Use {instead}.")
    return requested, "set by ddp_backend"


def _why_not_nccl(hardware: Hardware) -> str | None:
    if hardware.platform == "win32":
        return "Windows has no NCCL"
    if hardware.platform == "darwin":
        return "macOS has no NCCL"
    if hardware.accelerator != "cuda":
        return f"training runs on {hardware.accelerator or 'the CPU'}, and NCCL needs CUDA"
    if hardware.shared_gpu:
        return "ranks share a GPU, which NCCL does not allow"
    if "nccl" not in hardware.backends:
        return "this build of torch has no NCCL"
    return None
