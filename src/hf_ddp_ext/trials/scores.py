"""A trainer's metrics as the search sees them: the default score, and the direction of each."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from transformers import Trainer, TrainingArguments

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import goals
from hf_ddp_ext.search.goals import Goal, Measurement
from hf_ddp_ext.trainer.data.random_state import RandomState

T = TypeVar("T")

# Stock's default objective leaves out only the first three, and would add the others to the score.
_BOOKKEEPING = re.compile(
    r"epoch|.*_runtime|.*_per_second|.*_model_preparation_time|.*_jit_compilation_time|.*num_input_tokens_seen"
    r"|.*_mem_[cg]pu(_(alloc|peaked)_delta)?|(.*_)?num_tokens"
)


def goal_of(name: str, args: TrainingArguments) -> Goal:
    chosen = args.metric_for_best_model
    is_chosen = chosen is not None and name in (chosen, f"eval_{chosen}")
    return goals.of_metric(name, args.greater_is_better if is_chosen else None)


def measured(logs: Iterable[Mapping[str, object]], args: TrainingArguments) -> list[Measurement]:
    """Return the numbers in these logs that could be a score, in their order."""
    numbers = [(name, value) for entry in logs for name, value in entry.items() if isinstance(value, float)]
    known = {name: goal_of(name, args) for name in dict(numbers) if not _BOOKKEEPING.fullmatch(name)}
    return [(known[name], value) for name, value in numbers if name in known]


def summed_by_default(metrics: Mapping[str, float]) -> list[str]:
    """Return the metrics that Trainer's default objective adds up: the loss only if there is no other."""
    names = [name for name in metrics if not _BOOKKEEPING.fullmatch(name)]
    return [name for name in names if name != "eval_loss"] or names


def default_goal(metrics: Mapping[str, float], args: TrainingArguments) -> Goal:
    return goals.of_sum([goal_of(name, args) for name in summed_by_default(metrics)])


def step_of_kept_model(trainer: Trainer) -> int:
    """Return the step whose weights a training ends with."""
    state = trainer.state
    keeps_best = trainer.args.load_best_model_at_end and state.best_global_step is not None
    return int(state.best_global_step if keeps_best else state.global_step)


def logged_at(trainer: Trainer, step: int) -> dict[str, float]:
    """Return the metrics of the evaluation at a step, which may date from before a resume."""
    entries = [each for each in trainer.state.log_history if each["step"] == step]
    evaluations = [each for each in entries if any(name.startswith("eval_") for name in each)]
    return {name: value for each in evaluations for name, value in each.items() if name != "step"}


def evaluate_silently(trainer: Trainer, ignore_keys: list[str] | None = None, data: object = None) -> dict[str, float]:
    """Collective: evaluate so that no callback, log or random generator learns of it."""
    with Patcher() as patcher, RandomState.preserved(trainer.args.device):
        patcher.apply(trainer, "callback_handler.call_event", _tell_no_callback)
        patcher.set(trainer.state, "log_history", [])
        patcher.set(trainer, "control", copy.copy(trainer.control))  # a log or an evaluation that is due stays so
        given = [] if data is None else [data]
        metrics = trainer.evaluate(*given, ignore_keys=ignore_keys)
        return logged_at(trainer, trainer.state.global_step) | dict(metrics)


def _tell_no_callback(original: object, event: str, args: object, state: object, control: T, **kwargs: object) -> T:
    return control
