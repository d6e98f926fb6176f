"""Imported by the fork server, which thereby pays once for the libraries that every trial needs."""

import gc
import json
import os
import signal
from contextlib import suppress
from importlib import import_module

VARIABLE = "HF_DDP_PRELOAD"

if wanted := os.environ.get(VARIABLE):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process, and the children need this one
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU would make CUDA unusable after a fork
    for module, names in json.loads(wanted).items():
        for name in ["__name__", *names]:
            with suppress(Exception):  # the script's own import will say what is wrong
                getattr(import_module(module), name)
    gc.freeze()
