"""Imported by the fork server, which thereby pays once for the libraries that every trial needs."""

import gc
import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder

VARIABLE = "HF_DDP_PRELOAD"
SAFE = (
    *("torch", "torchvision", "numpy", "scipy", "pandas", "sklearn", "transformers", "accelerate", "datasets"),
    *("tokenizers", "peft", "trl", "sentence_transformers", "evaluate", "wandb", "mlflow", "hydra"),
)
"""Other libraries may parse flags, start threads or take a device as they are imported."""
set_by_libraries: dict[str, str] = {}
"""The variables that the libraries have set as they were imported, which a script would have too."""


def hidden_by(folder: str) -> list[str]:
    """Return the libraries in whose place a script in this folder imports a module of its own, such as evaluate.py."""
    return [name for name in SAFE if (spec := PathFinder.find_spec(name, [folder])) and spec.origin]


def _load(wanted: dict[str, list[str]]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process, and the children need this one
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU would make CUDA unusable after a fork
    sys.path[:] = [folder for folder in sys.path if folder]  # the current folder's files are not libraries
    before = dict(os.environ)
    for module, names in wanted.items():
        for name in ["__name__", *names]:
            with suppress(Exception):  # the script's own import will say what is wrong
                getattr(import_module(module), name)
    set_by_libraries.update({name: value for name, value in os.environ.items() if before.get(name) != value})
    gc.freeze()


if VARIABLE in os.environ:
    _load(json.loads(os.environ.pop(VARIABLE)))
