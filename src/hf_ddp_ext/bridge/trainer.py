"""Reading and setting a Trainer's private state."""

import functools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from hf_ddp_ext.bridge.contract import AFTER_STEP, COUNT_ITEMS, UnsupportedVersion
from hf_ddp_ext.bridge.hooks import Hooks

ENDLESS_STEPS = 1 << 40


def why_not_plain(trainer: Any) -> str | None:
    """What this trainer uses in place of one whole model in each process, if anything."""
    accelerator = trainer.accelerator
    parallelism = getattr(accelerator, "parallelism_config", None)
    reasons = {
        "FSDP": trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False),
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "model parallelism": getattr(trainer, "is_tp_enabled", False) or (parallelism and parallelism.total_size > 1),
        "DataParallel": trainer.args.n_gpu > 1,
        "XLA": accelerator.distributed_type == DistributedType.XLA,
        "smddp": getattr(accelerator.state, "backend", None) == "smddp",
    }
    return next((name for name, used in reasons.items() if used), None)


def overrides(trainer: Any, name: str) -> bool:
    """Whether a class from outside transformers replaces this method."""
    owner = next(cls for cls in type(trainer).__mro__ if name in vars(cls))
    return not owner.__module__.startswith("transformers.")


def follow_group(rank: int, size: int) -> None:
    """accelerate caches the rank and size, and the training arguments read them from it."""
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:
            state.update(num_processes=size, process_index=rank)


def unwrap(trainer: Any) -> None:
    """Make Trainer wrap the model anew. After evaluate() it would take the model for wrapped, and train apart."""
    model = trainer.model
    if vars(model).pop("_is_accelerate_prepared", False) or trainer.model_wrapped is not model:
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # takes off the autocast, which is put back
        trainer.model_wrapped = model


def take_back_wrapper(trainer: Any) -> None:
    """Put the model itself wherever a subclass has stored its wrapper.

    Sentence Transformers stores it in the loss and never replaces it, so every trial would train the first model.
    """
    model, wrapper = trainer.model, trainer.model_wrapped
    if wrapper is model:
        return
    held = [each for value in vars(trainer).values() for each in (value.values() if type(value) is dict else [value])]
    for holder in held:
        if isinstance(holder, torch.nn.Module) and holder is not model and holder is not wrapper:
            for path in [path for path, each in holder.named_modules(remove_duplicate=False) if each is wrapper]:
                parent, _, name = path.rpartition(".")
                setattr(holder.get_submodule(parent), name, model)


def silence_ddp(trainer: Any, hooks: Hooks) -> list[str]:
    """Stop the DDP wrapper from communicating, since lockstep does that. Returns the options this sets aside."""
    wrapper = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
    if not isinstance(wrapper, DistributedDataParallel):
        return []
    for name in ("require_backward_grad_sync", "require_forward_param_sync", "find_unused_parameters", "static_graph"):
        hooks.set(wrapper, name, False)
    return ["a DDP communication hook"] * bool(getattr(wrapper, "_comm_hooks", None))


def count_items(trainer: Any, batch: Any) -> int | None:
    """What Trainer would pass as num_items_in_batch for this batch alone."""
    with Hooks() as hooks:
        hooks.set(trainer.args, "average_tokens_across_devices", False)
        count = getattr(trainer, COUNT_ITEMS)([batch], torch.device("cpu"))
    return None if count is None else int(count)


def label_kind(trainer: Any) -> str:
    """One of "shifted" (the first label is never predicted), "unaligned" (CTC, a loss by row) and "plain"."""
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    names = [cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")]
    if any(name.endswith("ForCTC") for name in names):
        return "unaligned"
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return "plain"
    causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return "shifted" if causal or getattr(trainer, "_loss_shifts_labels", False) else "plain"


def loss_is_already_scaled(trainer: Any, counted: bool) -> bool:
    """Whether the user's loss divides by the accumulation steps in a way that we cannot see."""
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    return bool(declared) if declared is not None else (trainer.compute_loss_func is not None and not counted)


def set_accumulation(trainer: Any, steps: int) -> None:
    trainer.current_gradient_accumulation_steps = steps


def set_batch_size(trainer: Any) -> None:
    trainer._train_batch_size = trainer.args.train_batch_size


def open_ended(plan: tuple[Any, ...], accumulation: int) -> tuple[Any, ...]:
    """From the result of set_initial_training_values, one whose epochs end only when they are told to."""
    if len(plan) != 7:
        raise UnsupportedVersion(["uneven data: Trainer.set_initial_training_values returns something new"])
    return (sys.maxsize, ENDLESS_STEPS, *plan[2:5], ENDLESS_STEPS * accumulation, plan[6])


def stretch_schedule(trainer: Any, max_steps: int) -> None:
    """Give a schedule that Trainer made a new length, at the step that it has reached."""
    trainer.state.max_steps = max_steps
    current = trainer.lr_scheduler
    if trainer._created_lr_scheduler and isinstance(current, torch.optim.lr_scheduler.LambdaLR):
        trainer.lr_scheduler = None
        current.lr_lambdas = trainer.create_scheduler(max_steps, current.optimizer).lr_lambdas
        trainer.lr_scheduler = current
        current.last_epoch -= 1
        current.step()


def log_save_evaluate(trainer: Any, trial: Any, ignore_keys: list[str] | None) -> None:
    """Do what the control's flags ask for, from outside the loop."""
    no_loss = torch.zeros((), device=trainer.args.device)
    epoch = int(trainer.state.epoch or 0)
    getattr(trainer, AFTER_STEP)(no_loss, None, trainer.model_wrapped, trial, epoch, ignore_keys, time.time())


def run_dir(trainer: Any, trial: Any) -> str:
    return str(trainer._get_output_dir(trial))


@functools.cache
def allow_resuming_on_cpu() -> None:
    """On several CPU ranks, transformers 4 loads the optimizer onto "cpu:0", which torch.load does not know."""
    torch.serialization.register_package(
        1000, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
    )


def load_random_state(trainer: Any, checkpoint: str) -> None:
    trainer._load_rng_state(checkpoint)


def load_weights(trainer: Any, checkpoint: str) -> None:
    trainer._load_from_checkpoint(checkpoint)


def release_model(trainer: Any) -> None:
    """Drop each reference that Trainer holds to the model and its optimizer, without a garbage collection."""
    for owner in (trainer, trainer.callback_handler):
        owner.model = owner.optimizer = owner.lr_scheduler = None
    trainer.model_wrapped = None
    trainer.callback_handler.train_dataloader = trainer.callback_handler.eval_dataloader = None
    trainer.is_in_train, trainer._trial, trainer.current_flos = False, None, 0
    accelerator = trainer.accelerator
    if trainer.is_deepspeed_enabled:
        accelerator.free_memory()
        trainer.deepspeed = None
    accelerator._models, accelerator._optimizers, accelerator._schedulers, accelerator._dataloaders = [], [], [], []
    # A loader that was left half read stays on this list for good.
    accelerator.gradient_state.dataloader_references = [None]


def follow_arguments(trainer: Any, changed: set[str]) -> None:
    """Bring up to date what Trainer derived from its arguments when it was built."""
    args = trainer.args
    set_batch_size(trainer)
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


def adopt_model(trainer: Any, model: Any) -> None:
    if trainer.place_model_on_device:
        trainer._move_model_to_device(model, trainer.args.device)
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = model


def isolate_loggers(trainer: Any, hooks: Hooks) -> None:
    """MLflow and its like set themselves up once, and TensorBoard keeps a trial's folder for whatever follows."""
    for callback in trainer.callback_handler.callbacks:
        integration = any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__)
        if integration and hasattr(callback, "_initialized"):
            callback._initialized = False
            hooks.callback(setattr, callback, "_initialized", False)
        if integration and hasattr(callback, "logging_dir"):
            hooks.set(callback, "logging_dir", callback.logging_dir)


@contextmanager
def without_callbacks(trainer: Any, kind: type) -> Iterator[None]:
    handler = trainer.callback_handler
    removed = [(index, callback) for index, callback in enumerate(handler.callbacks) if isinstance(callback, kind)]
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, kind)]
    try:
        yield
    finally:
        for index, callback in removed:
            handler.callbacks.insert(index, callback)


def stock_step(trainer: Any) -> bool:
    return type(trainer).training_step is Trainer.training_step


def version_of(tensor: torch.Tensor) -> int:
    """Goes up with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)
