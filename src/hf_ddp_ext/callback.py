"""The callbacks that users add, and the wiring of Trainer's entry points."""

import functools
import os
from collections.abc import Callable
from typing import Any

import optuna
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import BestRun, TrainOutput

from hf_ddp_ext.environments import detect
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.patching import apply_for_good
from hf_ddp_ext.ray import worker
from hf_ddp_ext.search.worker import active_trial, hub_lookups
from hf_ddp_ext.trainer import calls
from hf_ddp_ext.trainer.compat import contract
from hf_ddp_ext.trials import hub_push, hyperparameter_search, trial_callback
from hf_ddp_ext.trials.pruning import MetricPruner


class DDPCallback(TrainerCallback):
    """Keeps a Trainer's ranks in step through training, evaluation and hyperparameter search.

    Pass it in `callbacks=` or to `add_callback`, on every rank. A trainer without it is stock, except inside the
    objective of `optimize`.
    """

    study: optuna.Study | None = None
    """The last search's study: the real one on rank 0, and a copy in memory on the others."""

    def __init__(self) -> None:
        install()

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: object) -> None:
        _refuse_unrelated_copies(args)
        calls.job_for(args)

    def on_prediction_step(self, args: TrainingArguments, *unused: object, **kwargs: object) -> None:
        jobs.current().progress()

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        if logs and state.is_world_process_zero and worker.in_worker():
            worker.report_logs(logs, state.global_step)


class PruningCallback(MetricPruner):
    """Reports a metric of each evaluation during training to a trial, and prunes on all ranks at the same step.

    Give it to a trainer inside the objective of `hf_ddp_ext.optimize`. It turns on all that `DDPCallback` does.

    Args:
        trial: The objective's argument.
        metric: The metric's name, such as "eval_loss". The prefix "eval_" may be left out.
    """

    def __init__(self, trial: optuna.trial.BaseTrial, metric: str) -> None:
        super().__init__(trial, metric)
        install()


def _is_guarded(trainer: Trainer) -> bool:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    has_callback = any(isinstance(callback, DDPCallback | PruningCallback) for callback in callbacks)
    return has_callback or active_trial.current() is not None


def _refuse_unrelated_copies(args: TrainingArguments) -> None:
    launched = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    if launched is None:
        place = detect.detect(os.environ)
        launched = place.size if place else 1
    if launched > 1 and args.world_size == 1:
        raise SetupError(
            f"This job has {launched} ranks, but {type(args).__name__} sees one, so each would train a copy of its "
            "own. Use hf_ddp_ext.DDPTrainingArguments, or DDPArgumentsMixin for another class of arguments. If a "
            "library builds these arguments itself, as SetFit does, start the script with `hf-ddp run`."
        )


def _train(trainer: Trainer, stock: Callable[..., TrainOutput], *args: Any, **kwargs: Any) -> TrainOutput:
    _refuse_unrelated_copies(trainer.args)
    run = functools.partial(hyperparameter_search.train, trainer, stock)
    return worker.train(trainer, run, *args, **kwargs) if worker.in_worker() else run(*args, **kwargs)


def _search(trainer: Trainer, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
    _refuse_unrelated_copies(trainer.args)
    options = hyperparameter_search.by_name(args, kwargs)
    if (backend := options.pop("backend")) not in (None, "optuna"):
        if trainer.args.world_size > 1:
            raise ValueError(
                f"With backend={getattr(backend, 'value', backend)!r}, each of the {trainer.args.world_size} ranks "
                "would start a search of its own, and train one model with different values. Use backend='optuna', "
                "or `hf-ddp sweep`, which reads the sweep files of Weights & Biases. See docs/scripts.md."
            )
        return stock(*args, **kwargs)
    contract.require(contract.Feature.SEARCH, contract.Feature.TRIALS)
    if worker.in_worker():
        worker.keep_study(options)

    def keep(study: optuna.Study) -> None:
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, DDPCallback):
                callback.study = study

    with hub_lookups.asking_once():
        best: BestRun | list[BestRun] = hyperparameter_search.hyperparameter_search(trainer, options, keep)
    if worker.in_worker():
        worker.report_best([each._asdict() for each in best] if isinstance(best, list) else best._asdict())
    return best


@functools.cache
def install() -> None:
    contract.refuse_old_version()
    apply_for_good(Trainer, "hyperparameter_search", _for_our_trainers(_search))
    apply_for_good(Trainer, "train", _for_our_trainers(_train))
    apply_for_good(Trainer, "training_step", _for_our_trainers(calls.training_step))
    apply_for_good(Trainer, "evaluate", _for_our_trainers(calls.evaluate))
    apply_for_good(Trainer, "predict", _for_our_trainers(calls.predict))
    apply_for_good(Trainer, "evaluation_loop", _for_our_trainers(calls.evaluation_loop))
    apply_for_good(Trainer, "save_model", _for_our_trainers(calls.save_model))
    apply_for_good(Trainer, "push_to_hub", hub_push.push)
    if not contract.problems(contract.Feature.PUSHING):  # otherwise train() refuses to push
        apply_for_good(Trainer, "_push_from_checkpoint", hub_push.push)
    apply_for_good(torch, "save", hub_push.save_without_token)


def _for_our_trainers(function: Callable[..., object]) -> Callable[..., object]:
    """`function` gets the trainer, then the stock method, and then the call's arguments."""

    @functools.wraps(function)
    def entry(original: Callable[..., object], trainer: Trainer, *args: object, **kwargs: object) -> object:
        if not _is_guarded(trainer):
            return original(trainer, *args, **kwargs)
        trial_callback.join_trial(trainer)
        return function(trainer, functools.partial(original, trainer), *args, **kwargs)

    return entry
