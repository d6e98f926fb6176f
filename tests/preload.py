"""Imported once by the fork server, so that each rank starts in a few milliseconds."""

import errno
import functools
import gc
import importlib.metadata
import importlib.util
import os
from multiprocessing import reduction

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import datasets  # noqa: F401
import scipy.stats  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.trainer_seq2seq  # noqa: F401

import hf_ddp_ext.runner.child.saving
import hf_ddp_ext.runner.sweep.script_command
import hf_ddp_ext.tuning  # noqa: F401
import toys  # noqa: F401

if importlib.util.find_spec("deepspeed"):  # accelerate would import it in every rank
    import deepspeed  # noqa: F401

# accelerate parses this package's metadata for every loader, which takes a sixth of a tiny job's time.
importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)
importlib.metadata.metadata("datasets")


def receive_unless_killed(connection, size, receive=reduction.recvfds):
    """A sweep's agents share this server in the tests, and one that is killed while it connects must not end it."""
    try:
        return receive(connection, size)
    except EOFError:
        raise ConnectionAbortedError(errno.ECONNABORTED, "the client is gone") from None


reduction.recvfds = receive_unless_killed
gc.freeze()
