"""Validation data for a script that has none: some of its training rows, the same in every trial."""

import random

from torch.utils.data import Subset
from transformers import Trainer
from transformers.trainer_utils import has_length

from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trainer.models import overrides

FEWEST_ROWS = 20
_MOST_HELD_OUT = 2000


def why_not(trainer: Trainer) -> str | None:
    data = trainer.train_dataset
    if getattr(trainer.args, "num_generations", None) or hasattr(trainer, "reward_funcs"):
        return f"a held-out loss says little about {type(trainer).__name__}"
    if not (has_length(data) and hasattr(data, "__getitem__")) or is_presharded(trainer):
        return "no rows can be held out of a stream, or of data that is sharded already"
    if overrides(trainer, "get_train_dataloader") and not type(trainer).__module__.startswith(("trl.", "sentence_")):
        return f"{type(trainer).__name__} builds its own loader, from which no rows can be held out"
    return f"its {len(data)} training rows are too few to hold some out" if len(data) < FEWEST_ROWS else None


def hold_out(trainer: Trainer) -> int:
    """Move a tenth of the training rows into `eval_dataset`, and return how many."""
    data = trainer.train_dataset
    held = set(random.Random(0).sample(range(len(data)), min(len(data) // 10, _MOST_HELD_OUT)))
    trainer.eval_dataset = _rows(data, sorted(held))
    trainer.train_dataset = _rows(data, [index for index in range(len(data)) if index not in held])
    return len(held)


def _rows(data: Loader, indices: list[int]) -> Loader:
    if hasattr(data, "select") and hasattr(data, "column_names"):
        return data.select(indices, keep_in_memory=True)
    return [data[index] for index in indices] if isinstance(data, list) else Subset(data, indices)
