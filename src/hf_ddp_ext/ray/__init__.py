"""Training and searching on Ray Train. `driver.py` starts a job, and `worker.py` runs inside its workers."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hf_ddp_ext.ray.driver import check_resources, report, run

__all__ = ["check_resources", "report", "run"]


def __getattr__(name: str) -> object:
    """Ray is imported on first use, since every trainer asks `worker.py` whether it runs under Ray."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.driver"), name)
