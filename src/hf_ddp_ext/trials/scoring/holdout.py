"""Validation data for a script that has none: some of its training rows, the same in every trial."""

import random

from torch.utils.data import Subset
from transformers import Trainer
from transformers.trainer_utils import has_length

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trainer.models import overrides

FEWEST_ROWS = 20
_MOST_HELD_OUT = 2000
REMEDY = "Give its Trainer an eval_dataset of other rows, or name a metric that it logs, such as train/loss."


def validation_of(trainer: Trainer) -> Loader:
    """Return the trainer's validation data, which may be a Sentence Transformers evaluator, or None."""
    return getattr(trainer, "evaluator", None) if trainer.eval_dataset is None else trainer.eval_dataset


def learns_from_rewards(trainer: Trainer) -> bool:
    return bool(getattr(trainer.args, "num_generations", None)) or hasattr(trainer, "reward_funcs")


def why_not(trainer: Trainer) -> str | None:
    """Return why no training rows can stand in for validation data."""
    data = trainer.train_dataset
    if isinstance(data, dict):
        return "no rows can be held out of several data sets"
    if learns_from_rewards(trainer):
        return f"a held-out loss says little about {type(trainer).__name__}"
    if not (has_length(data) and hasattr(data, "__getitem__")) or is_presharded(trainer):
        return "no rows can be held out of a stream, or of data that is sharded already"
    if overrides(trainer, "get_train_dataloader") and not type(trainer).__module__.startswith(("trl.", "sentence_")):
        return f"{type(trainer).__name__} builds its own loader, from which no rows can be held out"
    return f"its {len(data)} training rows are too few to hold some out" if len(data) < FEWEST_ROWS else None


def hold_out(trainer: Trainer, patcher: Patcher) -> int:
    """Move a tenth of the training rows into `eval_dataset` until `patcher` closes, and return how many."""
    data = trainer.train_dataset
    held = set(random.Random(0).sample(range(len(data)), min(len(data) // 10, _MOST_HELD_OUT)))
    patcher.set(trainer, "eval_dataset", _rows(data, sorted(held)))
    patcher.set(trainer, "train_dataset", _rows(data, [index for index in range(len(data)) if index not in held]))
    return len(held)


def _rows(data: Loader, indices: list[int]) -> Loader:
    if hasattr(data, "select") and hasattr(data, "column_names"):
        return data.select(indices, keep_in_memory=True)
    return [data[index] for index in indices] if isinstance(data, list) else Subset(data, indices)
