"""Giving all trials the same draws, such as a split of the data, and a verdict's runs fresh ones."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trials.scoring.score_messages import ScoreRequest

if TYPE_CHECKING:
    from transformers import Trainer

_SEED = 0


def seed_run(request: ScoreRequest | None, patcher: Patcher) -> None:
    """Call it before the user's first line. A fresh seed moves torch's generators, which draw a new head or adapter."""
    if request and request.fresh_seed and not request.shape.split_follows_seed:
        shifted = partial(_seed_shifted, request.fresh_seed)
        patcher.apply(torch, "manual_seed", shifted)
        patcher.apply(torch, "cuda.manual_seed", shifted)
        patcher.apply(torch, "cuda.manual_seed_all", shifted)
    patcher.apply(np, "random.default_rng", partial(_new_generator, itertools.count()))
    random.seed(_SEED)
    np.random.seed(_SEED)
    torch.manual_seed(_SEED)


def _seed_shifted(shift: int, original: Callable[[int], object], seed: int) -> object:
    return original((int(seed) + shift) % 2**63)


def _new_generator(counter: Iterator[int], original: Callable[..., object], seed: object = None) -> object:
    return original([_SEED, next(counter)] if seed is None else seed)


def shift_training(trainer: "Trainer", shift: int, patcher: Patcher) -> None:
    """Change the order of the rows and the dropout. Ranks that had different seeds, as in GRPO, still have."""
    if not shift:
        return
    args = trainer.args
    data_seed = (args.seed if args.data_seed is None else args.data_seed) + shift
    patcher.set(args, "seed", (args.seed + shift) % 2**32)
    patcher.set(args, "data_seed", data_seed)
    patcher.set(trainer.accelerator.dataloader_config, "data_seed", data_seed)
    torch.manual_seed((torch.initial_seed() + shift) % 2**63)
