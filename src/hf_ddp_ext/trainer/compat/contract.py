"""The private parts of transformers and accelerate that each feature needs, checked at start-up."""

import functools
import inspect
from collections.abc import Iterator

import accelerate
import torch
import transformers
from accelerate import data_loader
from accelerate.state import AcceleratorState, PartialState
from packaging.version import Version
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.trainer_callback import CallbackHandler

from hf_ddp_ext.errors import UnsupportedVersion
from hf_ddp_ext.trainer.compat.state import TrainingPlan

TESTED = "transformers 4.57 to 5.27 with accelerate 1.16"

# By feature: the owner, the name, and the parameters that it must begin with.
_NEEDS: dict[str, list[tuple[type, str, str]]] = {
    "agreed decisions": [
        (Trainer, "_maybe_log_save_evaluate", "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time"),
        (Trainer, "_evaluate", "trial"),
        (Trainer, "_load_best_model", ""),
        (CallbackHandler, "call_event", "event args state control"),
    ],
    "uneven data and loss scale": [
        (Trainer, "_inner_training_loop", "batch_size"),
        (DistributedDataParallel, "_build_params_for_reducer", ""),
        (DistributedDataParallel, "will_sync_module_buffers", ""),
        (torch.distributed.Reducer, "_autograd_hook", ""),
        (torch.distributed.Reducer, "_reset_state", ""),
        (Trainer, "get_batch_samples", "epoch_iterator num_batches device"),
        (Trainer, "set_initial_training_values", "args dataloader"),
        (Trainer, "training_step", "model inputs num_items_in_batch"),
        (Trainer, "_get_num_items_in_batch", "batch_samples device"),
        (Trainer, "_load_rng_state", "checkpoint"),
        (data_loader.BatchSamplerShard, "__init__", "batch_sampler num_processes process_index"),
        (data_loader.IterableDatasetShard, "__init__", "dataset batch_size"),
        (data_loader.DataLoaderDispatcher, "__init__", "dataset split_batches"),
    ],
    "exact evaluation": [
        (Trainer, "evaluation_loop", "dataloader description prediction_loss_only ignore_keys metric_key_prefix"),
        (Trainer, "prediction_step", "model inputs prediction_loss_only"),
    ],
    "whole checkpoints": [
        (Trainer, "_save_checkpoint", "model trial"),
        (Trainer, "_get_output_dir", "trial"),
        *(
            (Trainer, writer, "output_dir")
            for writer in ("save_model", "_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
        ),
    ],
    "pushes to the Hub": [(Trainer, "_push_from_checkpoint", "checkpoint_folder")],
    "hyperparameter search": [
        (Trainer, "_hp_search_setup", "trial"),
        (Trainer, "_report_to_hp_search", "trial step metrics"),
        (Trainer, "_determine_best_metric", "metrics trial"),
        (Trainer, "_get_train_sampler", ""),
        (Trainer, "_set_signature_columns_if_needed", ""),
        (Trainer, "_load_from_checkpoint", "resume_from_checkpoint"),
        (AcceleratorState, "_reset_state", ""),
        (AcceleratorState, "_shared_state", ""),
        (PartialState, "_shared_state", ""),
    ],
}


def unsupported(problems: list[str]) -> UnsupportedVersion:
    listed = "".join(f"  {problem}\n" for problem in problems)
    return UnsupportedVersion(
        f"hf_ddp_ext cannot work with transformers {transformers.__version__} and accelerate {accelerate.__version__}:"
        f"\n{listed}It works with {TESTED}. Install one of those, or a newer hf_ddp_ext."
    )


def problems() -> Iterator[str]:
    if Version(transformers.__version__) < Version("4.57.0.dev0"):
        yield "all features: transformers is too old"
    for feature, needs in _NEEDS.items():
        for owner, name, expected in needs:
            part = getattr(owner, name, None)
            wanted = expected.split()
            if part is None:
                yield f"{feature}: {owner.__name__}.{name} is gone"
            elif wanted:
                parameters = list(inspect.signature(part).parameters.values())[1:]
                passes_on = any(each.kind is each.VAR_POSITIONAL for each in parameters)  # another library's patch
                if not passes_on and [each.name for each in parameters[: len(wanted)]] != wanted:
                    yield f"{feature}: {owner.__name__}.{name} no longer takes ({', '.join(wanted)})"


def check_first_step(trainer: Trainer) -> None:
    """Check what only a trainer has, once its loop runs. After a rename, gradients would silently be scaled wrongly."""
    names = ["current_gradient_accumulation_steps"]
    names += ["_loss_shifts_labels"] if Version(transformers.__version__).release >= (5, 27) else []
    if missing := [name for name in names if not hasattr(trainer, name)]:
        raise unsupported([f"loss scale: a Trainer no longer has {name}" for name in missing])


def as_plan(values: tuple[int, ...]) -> TrainingPlan:
    if len(values) != len(TrainingPlan._fields):
        raise unsupported(["uneven data: Trainer.set_initial_training_values returns something new"])
    return TrainingPlan(*values)


@functools.cache
def check() -> None:
    if found := list(problems()):
        raise unsupported(found)
