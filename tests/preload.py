"""Imported once by the fork server, so that each rank starts in a few milliseconds."""

import gc
import importlib.util
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import datasets  # noqa: F401
import torch._dynamo  # noqa: F401

import toys  # noqa: F401

if importlib.util.find_spec("deepspeed"):  # accelerate would import it in every rank
    import deepspeed  # noqa: F401

gc.freeze()
