"""Reading and setting the private state of Trainer and accelerate.

`contract.py` lists each attribute that is set here, or read with a default, since its rename would raise nothing.
"""

import functools
import inspect
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedTokenizerBase, ProcessorMixin, Trainer, trainer_utils
from transformers.trainer import safe_globals
from transformers.trainer_pt_utils import LabelSmoother

from hf_ddp_ext.patching import Patcher, apply_for_good

ENDLESS_STEPS = 1 << 40


class TrainingPlan(NamedTuple):
    """The result of `Trainer.set_initial_training_values`."""

    epochs: int
    steps_per_epoch: int
    examples: int
    samples: float
    batch_size_or_by_epochs: int
    batches_per_epoch: int | None
    max_steps: int


@functools.cache
def use_own_device_in_barriers() -> None:
    """accelerate's barrier takes the local rank for the device, which is wrong where ranks share or hide cards."""
    apply_for_good(PartialState, "wait_for_everyone", wait_on_own_device)


def wait_on_own_device(original: Callable[..., None], state: PartialState, *args: object, **kwargs: object) -> None:
    if state.device.type == "cuda" and state.use_distributed:
        torch.distributed.barrier(device_ids=[torch.cuda.current_device()])
    else:
        original(state, *args, **kwargs)


def unwrap(trainer: Trainer) -> None:
    """Make Trainer wrap the model anew. After evaluate() it would take the model for wrapped, and train apart."""
    model = trainer.model
    if vars(model).pop("_is_accelerate_prepared", False) or trainer.model_wrapped is not model:
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # takes off the autocast, which is put back
        trainer.model_wrapped = model


def take_back_wrapper(trainer: Trainer) -> None:
    """Put the model itself wherever a subclass has stored its wrapper.

    Sentence Transformers stores it in the loss and never replaces it, so every trial would train the first model.
    """
    model = trainer.model
    wrapper = trainer.model_wrapped
    if wrapper is model:
        return
    held = [each for value in vars(trainer).values() for each in (value.values() if type(value) is dict else [value])]
    for holder in held:
        if isinstance(holder, nn.Module) and holder is not model and holder is not wrapper:
            for path in [path for path, each in holder.named_modules(remove_duplicate=False) if each is wrapper]:
                parent, _, name = path.rpartition(".")
                setattr(holder.get_submodule(parent), name, model)


def count_items(trainer: Trainer, batch: object) -> int | None:
    """Return what Trainer would pass as num_items_in_batch for this batch alone."""
    with Patcher() as patcher:
        patcher.set(trainer.args, "average_tokens_across_devices", False)
        # transformers 5.10 to 5.14 leave out an encoder-decoder model's first label, which its loss has.
        if loss_shifts_labels(trainer) and getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
            patcher.set(trainer, "_loss_shifts_labels", False)
        count = type(trainer)._get_num_items_in_batch(trainer, [batch], torch.device("cpu"))
    return None if count is None else int(count)


def has_loaded_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def loss_shifts_labels(trainer: Trainer) -> bool:
    return bool(getattr(trainer, "_loss_shifts_labels", False))


def loss_must_scale_itself(trainer: Trainer, counted: bool) -> bool:
    """Tell whether Trainer leaves the division by the accumulation steps to the loss, because that gets a count."""
    is_undeclared = getattr(trainer, "loss_is_scaled_for_ga", None) is None
    return counted and is_undeclared and trainer.args.gradient_accumulation_steps > 1


def loss_is_already_scaled(trainer: Trainer, counted: bool) -> bool:
    """Tell whether the user's loss divides by the accumulation steps in a way that we cannot see."""
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    return bool(declared) if declared is not None else (trainer.compute_loss_func is not None and not counted)


def keep_accelerate_from_dividing(trainer: Trainer, patcher: Patcher) -> None:
    """In transformers 5.2 to 5.4, accelerate divides a loss by the accumulation steps although Trainer has done so."""
    state = trainer.accelerator.gradient_state
    if state.num_steps != 1 and not trainer.is_deepspeed_enabled:
        patcher.set(state, "plugin_kwargs", state.plugin_kwargs | {"num_steps": 1})


def train_batch_size(trainer: Trainer) -> int:
    """Return the batch size in use, which auto_find_batch_size may have lowered."""
    return int(trainer._train_batch_size)


def set_train_batch_size(trainer: Trainer, size: int) -> None:
    trainer._train_batch_size = size


def stretch_schedule(trainer: Trainer, max_steps: int) -> bool:
    """Change the number of steps. Return whether the schedule follows, which it does if Trainer made it."""
    trainer.state.max_steps = max_steps
    current = trainer.lr_scheduler
    if not (trainer._created_lr_scheduler and isinstance(current, torch.optim.lr_scheduler.LambdaLR)):
        return False
    trainer.lr_scheduler = None
    current.lr_lambdas = trainer.create_scheduler(max_steps, current.optimizer).lr_lambdas
    trainer.lr_scheduler = current
    current.last_epoch -= 1
    current.step()
    return True


def log_save_evaluate(trainer: Trainer, trial: object, ignore_keys: list[str] | None, loss: torch.Tensor) -> None:
    """Do what the control's flags ask for, from outside the loop. `loss` is the sum that has not been logged."""
    epoch = int(trainer.state.epoch or 0)
    trainer._maybe_log_save_evaluate(loss, None, trainer.model_wrapped, trial, epoch, ignore_keys, time.time())


def run_dir(trainer: Trainer, trial: object) -> str:
    return str(trainer._get_output_dir(trial))


def save_checkpoint_into(trainer: Trainer, trial: object, folder: Path) -> None:
    """Write a whole checkpoint in another folder, without callbacks, uploads, or any change to the best checkpoint."""
    settings = {"save_only_model": False, "save_total_limit": None, "push_to_hub": False, "save_strategy": "no"}
    with Patcher() as patcher:
        patcher.apply(trainer, "_get_output_dir", functools.partial(_use_folder, folder))
        for name, value in settings.items():
            patcher.set(trainer.args, name, value)
        trainer._save_checkpoint(trainer.model_wrapped, trial)


def _use_folder(folder: Path, original: object, trial: object) -> str:
    return str(folder)


def logged_loss(trainer: Trainer) -> tuple[float, int]:
    """Return the sum of the losses that have been logged, and the step of the last log."""
    return trainer._total_loss_scalar, trainer._globalstep_last_logged


def set_logged_loss(trainer: Trainer, total: float, step: int) -> None:
    """Make the logged loss and the final training loss those of a run that began at step 0."""
    trainer._total_loss_scalar = total
    trainer._globalstep_last_logged = step
    trainer._initial_global_step = 0


@functools.cache
def allow_resuming_on_cpu() -> None:
    """On several CPU ranks, transformers 4 loads the optimizer onto "cpu:0", which torch.load does not know."""
    torch.serialization.register_package(
        1000, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
    )


def random_state_loader(trainer: Trainer) -> Callable[[str], None]:
    loader: Callable[[str], None] = trainer._load_rng_state
    return loader


def load_first_ranks_random_state(checkpoint: str, saved_ranks: int) -> None:
    """Load the CPU generators of the checkpoint's rank 0. Trainer finds no file for a rank that the run lacked."""
    path = Path(checkpoint, "rng_state_0.pth" if saved_ranks > 1 else "rng_state.pth")
    if not path.is_file():
        return
    with safe_globals():
        state = torch.load(path, weights_only=True)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])


def load_weights(trainer: Trainer, checkpoint: str) -> None:
    trainer._load_from_checkpoint(checkpoint)


def load_best_weights(trainer: Trainer, checkpoint: str) -> None:
    with Patcher() as patcher:
        patcher.set(trainer.state, "best_model_checkpoint", checkpoint)
        trainer._load_best_model()


def silence_jit_checkpoints(trainer: Trainer, patcher: Patcher) -> bool:
    """Keep enable_jit_checkpoint's timer from saving on one rank by itself. Return whether the option is on."""
    managers = [getattr(each, "jit_manager", None) for each in trainer.callback_handler.callbacks]
    for manager in filter(None, managers):
        patcher.apply(manager, "_enable_checkpoint", _save_nothing)
    return any(managers)


def _save_nothing(original: object) -> None:
    pass


def release_model(trainer: Trainer) -> None:
    """Drop each reference that Trainer holds to the model and its optimizer, without a garbage collection."""
    for owner in (trainer, trainer.callback_handler):
        owner.model = None
        owner.optimizer = None
        owner.lr_scheduler = None
    trainer.model_wrapped = None
    trainer.callback_handler.train_dataloader = None
    trainer.callback_handler.eval_dataloader = None
    trainer.is_in_train = False
    trainer._trial = None
    trainer.current_flos = 0
    accelerator = trainer.accelerator
    accelerator._models = []
    accelerator._optimizers = []
    accelerator._schedulers = []
    accelerator._dataloaders = []
    trainer.deepspeed = None
    forget_loaders()


def forget_loaders() -> None:
    """A loader that was left half read stays on accelerate's list for good."""
    GradientState().dataloader_references = [None]


def name_of_kept_loader(trainer: Trainer, loader: object) -> str | None:
    """Return the name under which Trainer keeps an evaluation loader for its persistent workers, if it does."""
    kept: dict[str, object] = getattr(trainer, "_eval_dataloaders", {})
    return next((name for name, each in kept.items() if each is loader), None)


def follow_arguments(trainer: Trainer, changed: set[str]) -> None:
    """Bring up to date what Trainer derived from its arguments when it was built."""
    args = trainer.args
    trainer._train_batch_size = args.train_batch_size
    vars(trainer).pop("_eval_dataloaders", None)
    if "label_smoothing_factor" in changed:
        trainer.label_smoother = LabelSmoother(args.label_smoothing_factor) if args.label_smoothing_factor else None
    if "neftune_noise_alpha" in changed:
        trainer.neftune_noise_alpha = args.neftune_noise_alpha
    if "label_names" in changed and args.label_names:
        trainer.label_names = args.label_names
    if changed & {"fp16", "bf16"} and not trainer.is_deepspeed_enabled:
        AcceleratorState._reset_state()
        trainer.create_accelerator_and_postprocess()


def adopt_model(trainer: Trainer, model: nn.Module) -> None:
    if trainer.place_model_on_device:
        trainer._move_model_to_device(model, trainer.args.device)
    trainer.model = model
    trainer.model_wrapped = model
    trainer.callback_handler.model = model


def align_special_tokens(trainer: Trainer) -> None:
    """Do to a new model what train() does to it. transformers 4 does that only to the model that it replaces."""
    align = getattr(trainer_utils, "align_special_tokens", None)
    has_tokens = isinstance(trainer.processing_class, PreTrainedTokenizerBase | ProcessorMixin)
    if align and has_tokens and hasattr(trainer.model, "config"):
        align(trainer.model, trainer.processing_class)


def used_columns(trainer: Trainer) -> list[str]:
    """Return the columns that `remove_unused_columns` keeps. The trainer does not learn that we asked."""
    with Patcher() as patcher:
        patcher.set(trainer, "_signature_columns", trainer._signature_columns)
        trainer._set_signature_columns_if_needed()
        return list(trainer._signature_columns)


def rates_under_stock_schedule(trainer: Trainer) -> list[float]:
    """Return the rates that the optimizer was built with, or nothing if the user's own schedule may replace them."""
    if trainer.is_deepspeed_enabled or not trainer._created_lr_scheduler:
        return []
    return [float(group.get("initial_lr", group["lr"]) or 0) for group in trainer.optimizer.param_groups]


def isolate_loggers(trainer: Trainer, patcher: Patcher, tensorboard_folder: Callable[[str | None], str]) -> None:
    """MLflow and its like set themselves up once, and TensorBoard keeps a trial's folder for whatever follows."""
    callback: Any
    for callback in trainer.callback_handler.callbacks:
        integration = any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__)
        if integration and hasattr(callback, "_initialized"):
            callback._initialized = False
            patcher.callback(setattr, callback, "_initialized", False)
        if integration and hasattr(callback, "logging_dir"):
            patcher.set(callback, "logging_dir", callback.logging_dir)
        if integration and getattr(callback, "_SummaryWriter", None):
            patcher.apply(callback, "_SummaryWriter", functools.partial(_write_into, tensorboard_folder))
            patcher.callback(_close_writer, callback)


def _write_into(
    folder: Callable[[str | None], str], original: Callable[..., object], log_dir: str | None, **kwargs: object
) -> object:
    return original(log_dir=folder(log_dir), **kwargs)


def _close_writer(callback: Any) -> None:
    """An evaluation after the training opens the writer again."""
    if callback.tb_writer is not None:
        callback.tb_writer.close()
        callback.tb_writer = None


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that goes up with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm)


def has_forward_hooks(module: nn.Module) -> bool:
    """Tell whether code from outside transformers and accelerate runs around the module's forward."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), vars(module).get("forward")]
    return any(
        not str(getattr(each, "__module__", "")).startswith(("transformers.", "accelerate.")) for each in hooks if each
    )


def generation_is_special(trainer: Trainer) -> bool:
    """Tell whether Seq2SeqTrainer samples, or returns several sequences for each row."""
    settings = vars(trainer.model.generation_config) | getattr(trainer, "_gen_kwargs", {})
    return bool(settings.get("do_sample") or (settings.get("num_return_sequences") or 1) > 1)


def filters_evaluation_loss(trainer: Trainer) -> bool:
    """Tell whether Trainer would leave NaN batches out of the evaluation loss. Older versions never do."""
    names = inspect.unwrap(Trainer.evaluation_loop).__code__.co_names
    return bool(trainer.args.logging_nan_inf_filter) and "logging_nan_inf_filter" in names
