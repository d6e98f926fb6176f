"""What can be learnt from a trainer that is about to train."""

import math
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from hf_ddp_ext.errors import RankFailure
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import calls, models, strategies
from hf_ddp_ext.trials.checks import fingerprint
from hf_ddp_ext.trials.scoring import evaluating, holdout, rows
from hf_ddp_ext.trials.scoring.score_messages import TrainerFacts

_ATTENTION_LAYERS = 4
_LARGE_MODEL = 500_000_000
_USUAL_RATES = {False: 1e-4, True: 2e-5}
"""For tuning all weights with Adam, by whether the model is large. LoRA's best rate is about ten times that."""


def describe(trainer: Trainer, stands_in_for: int = 1) -> TrainerFacts:
    """Collective: return the trainer's facts. It cannot train afterwards, since its optimizer is built too early."""
    args = trainer.args
    facts = TrainerFacts(why_no_holdout=holdout.why_not(trainer))
    facts.global_batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size * stands_in_for
    steps_per_epoch = math.ceil(rows.count(trainer.train_dataset) / facts.global_batch)
    facts.steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
    facts.learns_from_rewards = holdout.learns_from_rewards(trainer)
    facts.uses_vllm_server = getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "server"
    # An evaluation needs less memory than a training step of the same size. GRPO's batch must hold whole groups.
    is_known_to_fit = args.eval_strategy != "no" or facts.learns_from_rewards
    most = args.per_device_eval_batch_size if is_known_to_fit else args.per_device_train_batch_size
    facts.eval_batch = min(args.per_device_eval_batch_size, most)
    _describe_metrics(trainer, facts)
    with calls.call(trainer, "train()") as job:
        facts.digests = fingerprint.of_trainer(trainer, job.group)
        if not strategies.choose(trainer, job.group).is_sharded:
            facts.gives_no_loss = _gives_no_loss(trainer)
    _describe_optimizer(trainer, facts)
    facts.in_use |= _other_values(trainer, facts.has_own_optimizer)
    return facts


def _describe_metrics(trainer: Trainer, facts: TrainerFacts) -> None:
    args = trainer.args
    validation = holdout.validation_of(trainer)
    if validation is not None:
        facts.validation_sets = [str(name) for name in validation] if isinstance(validation, dict) else []
        is_same = validation is trainer.train_dataset
        facts.trains_on_validation = is_same or rows.has_seen(rows.read(trainer.train_dataset), rows.read(validation))
    if (evaluator := getattr(trainer, "evaluator", None)) is not None:
        facts.declared[evaluating.EVALUATOR] = bool(getattr(evaluator, "greater_is_better", True))
    chosen = args.metric_for_best_model
    if facts.learns_from_rewards and chosen in (None, "loss", "eval_loss"):
        is_unseen = validation is not None and not facts.trains_on_validation
        facts.default_metric = "eval_reward" if is_unseen else "train/reward"
    elif chosen:
        facts.default_metric = chosen if chosen.startswith("eval_") else f"eval_{chosen}"
        facts.declared[facts.default_metric] = bool(args.greater_is_better)
    elif evaluator is not None and trainer.eval_dataset is None:
        facts.default_metric = evaluating.EVALUATOR
    elif facts.validation_sets and len(facts.validation_sets) == 1:
        facts.default_metric = f"eval_{facts.validation_sets[0]}_loss"


def _gives_no_loss(trainer: Trainer) -> bool:
    """Run one batch through Trainer's own evaluation step. If that fails here, a trial will show why."""
    data = trainer.train_dataset if trainer.eval_dataset is None else trainer.eval_dataset
    if isinstance(data, dict) or models.overrides(trainer, "prediction_step", "evaluation_loop", "evaluate"):
        return False
    try:
        with Patcher() as patcher:
            patcher.set(trainer.args, "per_device_eval_batch_size", 1)
            patcher.set(trainer.args, "dataloader_num_workers", 0)
            patcher.set(trainer.args, "dataloader_persistent_workers", False)
            patcher.set(trainer.args, "dataloader_prefetch_factor", None)
            batch = next(iter(trainer.get_eval_dataloader(data)))
        return trainer.prediction_step(trainer.model.eval(), batch, prediction_loss_only=True)[0] is None
    except RankFailure:
        raise
    except Exception:
        return False


def rates_of(optimizer: object) -> list[float]:
    """Return each group's rate as it was before any schedule. There are none without an optimizer."""
    return [float(group.get("initial_lr", group["lr"]) or 0) for group in getattr(optimizer, "param_groups", ())]


def _describe_optimizer(trainer: Trainer, facts: TrainerFacts) -> None:
    builds_own = trainer.optimizer_cls_and_kwargs or models.overrides(trainer, "create_optimizer")
    if trainer.optimizer is None and builds_own and not trainer.is_deepspeed_enabled:
        with suppress(Exception):  # it may need the wrapped model
            trainer.create_optimizer()
    optimizer = trainer.optimizer
    rates = rates_of(optimizer)
    facts.has_own_optimizer = bool(rates)
    facts.in_use["learning_rate"] = [*dict.fromkeys(rates or [trainer.args.learning_rate])]
    kind = type(optimizer).__name__ if rates else str(trainer.args.optim)
    is_pretrained = any(isinstance(each, PreTrainedModel) and each.name_or_path for each in trainer.model.modules())
    if "adam" in kind.lower() and is_pretrained and not facts.learns_from_rewards and not hasattr(trainer.args, "beta"):
        size = sum(getattr(each, "ds_numel", each.numel()) for each in trainer.model.parameters() if _is_built(each))
        facts.usual_rate = _USUAL_RATES[size > _LARGE_MODEL] * (10 if _lora_of(trainer) else 1)


def _is_built(parameter: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(parameter)


def _lora_of(trainer: Trainer) -> Any:
    """Return the model's LoraConfig, or None. PEFT is no dependency."""
    configs = getattr(trainer.model, "peft_config", {}).values()
    return next((config for config in configs if type(config).__name__ == "LoraConfig"), None)


def _other_values(trainer: Trainer, has_own_optimizer: bool) -> dict[str, list[float | str]]:
    """Leave out each value that this training does without."""
    args = trainer.args
    names = ["max_steps" if args.max_steps > 0 else "num_train_epochs", "gradient_accumulation_steps"]
    has_schedule = trainer.lr_scheduler is None and args.lr_scheduler_type not in ("constant", "reduce_lr_on_plateau")
    names += ["warmup_steps"] if has_schedule and not getattr(args, "warmup_ratio", None) else []
    names += [] if has_own_optimizer else ["weight_decay"]
    names += ["beta"] if isinstance(getattr(args, "beta", None), float) else []
    found: dict[str, list[float | str]] = {name: [getattr(args, name)] for name in names}
    if lora := _lora_of(trainer):
        found |= {"LoraConfig.r": [lora.r], "LoraConfig.lora_alpha": [lora.lora_alpha]}
        if isinstance(lora.target_modules, set | list) and len(lora.target_modules) <= _ATTENTION_LAYERS:
            found["LoraConfig.target_modules"] = [",".join(sorted(lora.target_modules))]
    return found
