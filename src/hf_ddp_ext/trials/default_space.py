"""The space of a `hyperparameter_search` that was given none: Trainer's, less what has no effect on this trainer."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import optuna
from transformers import Trainer
from transformers.trainer_utils import default_hp_space_optuna

from hf_ddp_ext.trials.objective import Space


def of(trainer: Trainer) -> Space:
    is_overruled = {
        "num_train_epochs": trainer.args.max_steps > 0,
        "learning_rate": trainer.optimizer_cls_and_kwargs is not None,
    }
    return partial(_draw_without, [name for name in is_overruled if is_overruled[name]])


def _draw_without(left_out: Collection[str], trial: optuna.trial.BaseTrial) -> Mapping[str, object]:
    draws = default_hp_space_optuna(_PutOff(trial))
    return {name: draw() for name, draw in draws.items() if name not in left_out}


class _PutOff:
    """Stands for a trial, and answers each `suggest_*` with a function that will draw the value."""

    def __init__(self, trial: optuna.trial.BaseTrial) -> None:
        self._trial = trial

    def __getattr__(self, name: str) -> Callable[..., Callable[[], object]]:
        return lambda *args, **kwargs: partial(getattr(self._trial, name), *args, **kwargs)
