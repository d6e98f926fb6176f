"""What can be known about a trainer's model and loss from their classes."""

import inspect

from torch import nn
from transformers import Trainer, TrainerCallback

from hf_ddp_ext.trainer.compat import state as internals

_ROW_WISE_HEADS = (
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForImageClassification"),
    *("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration"),
)
_KNOWN_MODULES = ("torch.nn.", "transformers.", "peft.")
_OURS_OR_STOCK = ("transformers.", "hf_ddp_ext.")


def base_model(trainer: Trainer) -> nn.Module:
    """Return the model inside a PEFT wrapper."""
    model: nn.Module = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    return model


def overrides(trainer: Trainer, *names: str) -> bool:
    """Tell whether a class from outside transformers replaces any of these methods."""
    owners = (next((cls for cls in type(trainer).__mro__ if name in vars(cls)), Trainer) for name in names)
    return any(not owner.__module__.startswith("transformers.") for owner in owners)


def own_batch_method(trainer: Trainer) -> str | None:
    """Return the name of the method in which a subclass takes batches from the loader by itself, if it has one."""
    if overrides(trainer, "get_batch_samples"):
        return "get_batch_samples"
    for name in ("_inner_training_loop", "_run_epoch"):
        code = getattr(inspect.unwrap(getattr(type(trainer), name, None)), "__code__", None)  # type: ignore[arg-type]
        calls = set(code.co_names if code and overrides(trainer, name) else ())
        if calls & {"training_step", "compute_loss"} and not calls & {"get_batch_samples", name}:
            return name
    return None


def has_stock_loss(trainer: Trainer) -> bool:
    """Tell whether the model is one of transformers' own, and its loss reaches Trainer unchanged."""
    stock_model = type(base_model(trainer)).__module__.startswith("transformers.models.")
    return stock_model and trainer.compute_loss_func is None and not overrides(trainer, "compute_loss")


def label_kind(trainer: Trainer) -> str:
    """Return "shifted" if the first label is never predicted, "unaligned" for CTC's loss by row, or "plain"."""
    model = base_model(trainer)
    names = [cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models.")]
    if any(name.endswith("ForCTC") for name in names):
        return "unaligned"
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return "plain"
    causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return "shifted" if causal or internals.loss_shifts_labels(trainer) else "plain"


def why_rows_may_interact(trainer: Trainer) -> str | None:
    """Return None if the loss is known to be a sum over rows, so that batches can be split or merged freely."""
    model = base_model(trainer)
    if any(internals.is_batch_norm(module) for module in model.modules()):
        return "The model has BatchNorm, whose statistics depend on the batch, so this changes the loss."
    known = has_stock_loss(trainer) and type(model).__name__.endswith(_ROW_WISE_HEADS)
    if not known or overrides(trainer, "training_step") or getattr(model.config, "output_router_logits", False):
        return "If rows affect each other in your loss (in-batch negatives, for one), this changes the loss."
    return None


def _has_foreign_modules(trainer: Trainer) -> bool:
    return any(map(_is_foreign, trainer.model.modules()))


def _is_foreign(module: nn.Module) -> bool:
    homes = (type(module).__module__, str(getattr(inspect.unwrap(module.forward), "__module__", "")))
    return internals.has_forward_hooks(module) or not all(home.startswith(_KNOWN_MODULES) for home in homes)


def training_runs_user_code(trainer: Trainer) -> bool:
    """Tell whether any code from outside torch, transformers and PEFT sees a training batch after its collator."""
    is_stock = has_stock_loss(trainer) and not overrides(trainer, "training_step", "_prepare_inputs", "_prepare_input")
    return not is_stock or _has_foreign_modules(trainer)


def may_keep_tallies(trainer: Trainer) -> bool:
    """Tell whether a subclass or a loss function sees each evaluation batch, and so may add up metrics of its own."""
    sees_batches = overrides(trainer, "compute_loss", "prediction_step")
    return sees_batches or trainer.compute_loss_func is not None


def evaluation_runs_user_code(trainer: Trainer) -> bool:
    """Tell whether an evaluation batch passes through any code that could start a collective."""
    stock_handler = TrainerCallback.on_prediction_step
    handlers = [getattr(each, "on_prediction_step", stock_handler) for each in trainer.callback_handler.callbacks]
    return (
        not has_stock_loss(trainer)
        or _has_foreign_modules(trainer)
        or overrides(trainer, "prediction_step")
        or trainer.preprocess_logits_for_metrics is not None
        or any(not str(getattr(handler, "__module__", "")).startswith(_OURS_OR_STOCK) for handler in handlers)
    )
