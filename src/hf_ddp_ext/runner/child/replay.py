"""The final run's trainers: each takes the weights that the winner ended with, in place of training."""

from pathlib import Path

from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from hf_ddp_ext.trainer import calls, strategies
from hf_ddp_ext.trials import winner


def remove_loggers(trainer: Trainer) -> None:
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [each for each in callbacks if not type(each).__module__.startswith("transformers.integrations")]


def in_place_of_training(trainer: Trainer, folder: str) -> TrainOutput | None:
    """Collective: return what `train()` returned in the trial, or None if its weights are gone."""
    with calls.call(trainer, "train()") as job:
        if not winner.restore(strategies.choose(trainer, job.group), Path(folder)):
            return None
    state = trainer.state
    summary = next((logs for logs in reversed(state.log_history) if "train_loss" in logs), {"train_loss": 0.0})
    if trainer.args.push_to_hub and trainer.args.save_strategy != "no":  # training would have pushed each checkpoint
        trainer.save_model()
    return TrainOutput(state.global_step, summary["train_loss"], {k: v for k, v in summary.items() if k != "step"})
