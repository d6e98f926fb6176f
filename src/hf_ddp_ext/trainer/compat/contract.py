"""What each feature needs of other libraries' private parts. A feature checks its own needs before it begins."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Collection, Iterator
from enum import Enum
from types import CodeType
from typing import NamedTuple

import accelerate
import torch
import transformers
from accelerate import data_loader
from accelerate.state import AcceleratorState, PartialState
from packaging.version import Version
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from hf_ddp_ext.errors import UnsupportedVersion
from hf_ddp_ext.log import say_once

OLDEST = "4.57"
NEWEST_TESTED = {"transformers": "5.27", "accelerate": "1.16", "trl": "1.21"}


class Feature(Enum):
    """A part of this package that can be refused by itself."""

    TRAINING = "training"
    DDP = "training on several ranks"
    EVALUATION = "evaluation"
    CHECKPOINTS = "checkpoints"
    JIT_CHECKPOINTS = "enable_jit_checkpoint"
    PUSHING = "pushes to the Hub"
    TRIALS = "trainers inside trials"
    SEARCH = "hyperparameter_search"
    GROUPS = "ranks_per_trial"


class Member(NamedTuple):
    """A class must have this member. If it is a method, its parameters must begin with these."""

    owner: type
    name: str
    parameters: str = ""

    def problems(self) -> Iterator[str]:
        member = getattr(self.owner, self.name, None)
        wanted = self.parameters.split()
        if member is None:
            yield f"{self.owner.__name__}.{self.name} is gone"
        elif wanted:
            parameters = list(inspect.signature(member).parameters.values())[1:]
            passes_on = any(each.kind is each.VAR_POSITIONAL for each in parameters)  # another library's patch
            if not passes_on and [each.name for each in parameters[: len(wanted)]] != wanted:
                yield f"{self.owner.__name__}.{self.name} no longer takes ({', '.join(wanted)})"


class Attributes(NamedTuple):
    """A module's code must use these attributes, from transformers `since` on.

    These are the ones that we set, or read with a default, so that a rename would raise nothing. Many exist only
    after some call, and cannot be looked for on an object.
    """

    module: str
    names: str
    since: str = OLDEST

    def problems(self) -> Iterator[str]:
        is_unused = self.module.startswith("datasets.") and self.module not in sys.modules
        if is_unused or Version(transformers.__version__) < Version(self.since):
            return
        for name in self.names.split():
            if name not in _names_used_by(self.module):
                yield f"{self.module} no longer uses {name}"


_LOADERS: list[Member | Attributes] = [
    Member(data_loader.BatchSamplerShard, "__init__", "batch_sampler num_processes process_index"),
    Member(data_loader.IterableDatasetShard, "__init__", "dataset batch_size"),
    Member(data_loader.DataLoaderDispatcher, "__init__", "dataset split_batches"),
    Attributes("accelerate.data_loader", "base_dataloader split_batches initial_seed"),
    Attributes("accelerate.state", "dataloader_references"),
    Attributes("torch.utils.data.dataloader", "_iterator _workers _shutdown_workers _get_iterator"),
    Attributes("datasets.iterable_dataset", "_distributed"),
    Attributes("datasets.arrow_dataset", "_format_type"),
]
_LOSS: list[Member | Attributes] = [
    Member(Trainer, "_get_num_items_in_batch", "batch_samples device"),
    Attributes("transformers.trainer", "average_tokens_across_devices"),
    Attributes("transformers.trainer", "_loss_shifts_labels", since="5.10"),
    Attributes("transformers.trainer", "is_distributed_loading_by_transformers", since="5.19"),
]
NEEDS: dict[Feature, list[Member | Attributes]] = {
    Feature.TRAINING: [
        Member(Trainer, "_inner_training_loop", "batch_size"),
        Member(Trainer, "set_initial_training_values", "args dataloader"),
        Member(Trainer, "get_batch_samples", "epoch_iterator num_batches device"),
        Member(Trainer, "training_step", "model inputs num_items_in_batch"),
        Member(Trainer, "_maybe_log_save_evaluate", "tr_loss grad_norm model trial epoch ignore_keys_for_eval"),
        Member(Trainer, "_evaluate", "trial ignore_keys_for_eval skip_scheduler"),
        Member(Trainer, "_determine_best_metric", "metrics trial"),
        Member(Trainer, "_save_checkpoint", "model trial"),
        Member(Trainer, "_load_from_checkpoint", "resume_from_checkpoint"),
        Member(Trainer, "_load_rng_state", "checkpoint"),
        Member(Trainer, "_load_best_model"),
        Member(CallbackHandler, "call_event", "event args state control"),
        Attributes("transformers.trainer", "current_gradient_accumulation_steps ignore_data_skip _train_batch_size"),
        Attributes("transformers.trainer", "loss_is_scaled_for_ga", since="5.19"),
        Attributes("transformers.core_model_loading", "_weight_conversions", since="5.0"),
        Attributes("transformers.integrations.peft", "_hf_peft_config_loaded"),
        Attributes("accelerate.accelerator", "_is_accelerate_prepared"),
        *_LOADERS,
        *_LOSS,
    ],
    Feature.DDP: [
        Member(DistributedDataParallel, "_build_params_for_reducer"),
        Member(DistributedDataParallel, "will_sync_module_buffers"),
        Member(torch.distributed.Reducer, "_autograd_hook"),
        Member(torch.distributed.Reducer, "_reset_state"),
        Attributes("torch._dynamo.eval_frame", "_orig_mod"),
    ],
    Feature.EVALUATION: [
        Member(Trainer, "evaluation_loop", "dataloader description prediction_loss_only ignore_keys metric_key_prefix"),
        Member(Trainer, "prediction_step", "model inputs prediction_loss_only"),
        Attributes("transformers.trainer", "_eval_dataloaders include_for_metrics"),
        Attributes("transformers.trainer_seq2seq", "_gen_kwargs"),
        *_LOADERS,
        *_LOSS,
    ],
    Feature.CHECKPOINTS: [
        Member(Trainer, "_get_output_dir", "trial"),
        Member(Trainer, "save_model", "output_dir _internal_call"),
        Member(Trainer, "_save", "output_dir"),
        Member(Trainer, "_save_optimizer_and_scheduler", "output_dir"),
        Member(Trainer, "_save_scaler", "output_dir"),
        Member(Trainer, "_save_rng_state", "output_dir"),
        Attributes("transformers.trainer", "save_only_model best_global_step best_model_checkpoint"),
    ],
    Feature.JIT_CHECKPOINTS: [
        Attributes("transformers.trainer_jit_checkpoint", "jit_manager _enable_checkpoint", since="5.0"),
    ],
    Feature.PUSHING: [Member(Trainer, "_push_from_checkpoint", "checkpoint_folder")],
    Feature.TRIALS: [
        Member(Trainer, "_set_signature_columns_if_needed"),
        Attributes("transformers.trainer", "_total_loss_scalar _globalstep_last_logged"),
        Attributes("transformers.trainer", "_initial_global_step", since="5.19"),
        Attributes("transformers.integrations.integration_utils", "_initialized _SummaryWriter logging_dir"),
    ],
    Feature.SEARCH: [
        Member(Trainer, "_hp_search_setup", "trial"),
        Member(Trainer, "_report_to_hp_search", "trial step metrics"),
        Member(AcceleratorState, "_reset_state"),
        Attributes("transformers.trainer", "_trial hp_search_backend current_flos label_smoother neftune_noise_alpha"),
        Attributes("transformers.trainer_utils", "align_special_tokens", since="5.2"),
        Attributes("accelerate.accelerator", "_models _optimizers _schedulers _dataloaders"),
    ],
    Feature.GROUPS: [
        Member(Trainer, "_get_train_sampler"),
        Member(AcceleratorState, "_shared_state"),
        Member(PartialState, "_shared_state"),
    ],
}


@functools.cache
def _names_used_by(module: str) -> set[str]:
    """Return the names of the attributes and globals in a module's file, which no other library's patch changes."""
    spec = importlib.util.find_spec(module)
    codes: list[CodeType] = [spec.loader.get_code(module)] if spec else []  # type: ignore[union-attr]
    names: set[str] = set()
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    return names


def problems(*features: Feature) -> list[str]:
    return [f"{each.value}: {problem}" for each in features for need in NEEDS[each] for problem in need.problems()]


def unsupported(found: list[str]) -> UnsupportedVersion:
    listed = "".join(f"  {problem}\n" for problem in found)
    newest = ", ".join(f"{name} {version}" for name, version in NEWEST_TESTED.items())
    return UnsupportedVersion(
        f"hf_ddp_ext cannot do this with transformers {transformers.__version__} and accelerate "
        f"{accelerate.__version__}:\n{listed}It works with transformers {OLDEST} and later, up to {newest}. Install "
        "one of those, or a newer hf_ddp_ext."
    )


def require(*features: Feature) -> None:
    """Raise `UnsupportedVersion` unless the installed libraries have all that these features need."""
    if found := problems(*features):
        raise unsupported(found)


def require_for_training(args: TrainingArguments) -> None:
    """Require, before the first step, each feature that a training with these arguments is going to use."""
    uses = {
        Feature.TRAINING: True,
        Feature.DDP: args.world_size > 1,
        Feature.EVALUATION: args.eval_strategy != "no",
        Feature.CHECKPOINTS: args.save_strategy != "no",
        Feature.JIT_CHECKPOINTS: getattr(args, "enable_jit_checkpoint", False),
        Feature.PUSHING: args.push_to_hub,
    }
    require(*(feature for feature, is_used in uses.items() if is_used))


def require_generation_steps(args: TrainingArguments) -> None:
    """Raise if these arguments of TRL generate for several batches at once, and we cannot tell for how many."""
    generates = any(cls.__name__ in ("GRPOConfig", "RLOOConfig") for cls in type(args).__mro__)
    if generates and not hasattr(args, "steps_per_generation"):
        raise unsupported([f"{Feature.GROUPS.value}: {type(args).__name__} has no steps_per_generation"])


def require_called(feature: Feature, awaited: Collection[str]) -> None:
    """Raise if any of our patches is still awaited, although Trainer has passed the place where it used to call it."""
    if awaited:
        raise unsupported([f"{feature.value}: Trainer no longer calls {target}" for target in sorted(awaited)])


def is_stock(trainer: Trainer, *names: str) -> bool:
    """Tell whether these methods are Trainer's own. One from elsewhere need not call what Trainer's calls."""
    methods = [inspect.unwrap(getattr(trainer, name)) for name in names if hasattr(trainer, name)]
    return all(getattr(method, "__module__", None) == Trainer.__module__ for method in methods)


def refuse_old_version() -> None:
    if Version(transformers.__version__) < Version(f"{OLDEST}.0.dev0"):
        raise unsupported(["all features: transformers is too old"])


def note_new_versions() -> None:
    """Say in one line which of the libraries in use are newer than those that we have tested."""
    newer = []
    for name, tested in NEWEST_TESTED.items():
        version = getattr(sys.modules.get(name), "__version__", tested)
        if Version(version).release[:2] > Version(tested).release:
            newer.append(f"{name} up to {tested}, and this is {version}")
    if newer:
        say_once(f"This release was tested with {'; with '.join(newer)}.")


def check() -> None:
    """Raise if any feature would be refused."""
    refuse_old_version()
    require(*Feature)
