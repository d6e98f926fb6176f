"""One trial of `hyperparameter_search`: an objective that trains the user's trainer with the values drawn."""

import math
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import optuna
from transformers import Trainer, TrainerControl, TrainingArguments
from transformers.trainer_utils import HPSearchBackend, default_compute_objective, has_length

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import goals
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, PrunedTogether
from hf_ddp_ext.search.worker.shared_trial import Watched
from hf_ddp_ext.trainer import notes, patches, strategies
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trainer.evaluation.loop import Metrics
from hf_ddp_ext.tuning import scores, trial_arguments, trial_trainers, winner
from hf_ddp_ext.tuning.checks import side_effects
from hf_ddp_ext.tuning.checks.unused_fields import FieldWatch, RateWatch
from hf_ddp_ext.tuning.pruning import comparable_step
from hf_ddp_ext.tuning.rungs import Rungs

Space = Callable[[optuna.trial.BaseTrial], Mapping[str, object]]


@dataclass
class SearchFunctions:
    """The functions that the user gave to `hyperparameter_search`."""

    hp_space: Space
    compute_objective: Callable[[Metrics], object] | None
    hp_name: Callable[[optuna.trial.BaseTrial], str] | None


class TrainerTrial:
    """Trains and scores one trial. The methods that take `original` are the handlers named in `patches.py`."""

    def __init__(self, trainer: Trainer, functions: SearchFunctions, active: ActiveTrial) -> None:
        self._trainer, self._functions, self._active = trainer, functions, active
        self._job, self._trial = active.job, active.trial
        self._unit = _steps_per_epoch(trainer, self._job.size)
        self._name: str | None = None
        self._loggers_open = self._is_pruned = False
        self._last: tuple[int, Metrics] | None = None
        self._best: Metrics | None = None
        self._rungs: Rungs | None = None
        self._rates: RateWatch | None = None
        self._score: float | list[float] | None = None

    def run(self) -> float | list[float]:
        trainer, active, patcher = self._trainer, self._active, Patcher()
        trial_trainers.of(active).is_one_trainer = True
        notes.forget(trainer)
        active.cleanup.callback(trial_trainers.free_model, trainer, self._job.group)
        active.cleanup.enter_context(patcher)
        active.cleanup.callback(lambda: trial_trainers.close_loggers(trainer) if self._loggers_open else None)
        self._apply(self._draw(), patcher)
        try:
            trainer.train(resume_from_checkpoint=self._earlier_checkpoint(), trial=self._trial)
        except PrunedTogether:
            self._is_pruned = True
            if self._loggers_open:
                trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
            self._conclude(is_cut_short=True)
            raise
        score = self._finish()
        self._conclude(is_cut_short=False)
        return score

    def _conclude(self, is_cut_short: bool) -> None:
        if self._rates:
            self._rates.conclude()
        if self._active.has_paused or not is_cut_short:
            self._watch.conclude()

    def _finish(self) -> float | list[float]:
        """Collective: score the weights that the training has ended with, and keep them if they may win."""
        if self._score is None:
            self._active.metrics = metrics = self._scored_metrics() or self._evaluate_once()
            self._score = self._objective(metrics)
            self._keep_weights(self._score if isinstance(self._score, list) else [self._score])
        return self._score

    def _keep_weights(self, values: list[float]) -> None:
        trainer, active, strategy = self._trainer, self._active, self._strategy
        root, path = trainer.args.output_dir, trainer.state.best_model_checkpoint
        # A sharded checkpoint can be loaded only from a disk that all ranks share.
        if strategy.is_sharded or not (trainer.args.load_best_model_at_end and path):
            may_win = active.ask_once("the best trial", lambda: self._trial.may_win(values, os.path.abspath(root)))
            if not (may_win and strategy.can_hold_best):
                return
            self._job.position.mark("saving the best model")
            path = Path(root, self._folder(self._trial), folders.BEST_MODEL)
            winner.keep(strategy, path)
        active.best_checkpoint = (os.path.relpath(path, root), socket.gethostname(), self._job.rank)

    def _draw(self) -> Mapping[str, object]:
        self._job.position.mark("hp_space")
        self._drawn = self._functions.hp_space(self._trial)
        if not hasattr(self._drawn, "items"):
            raise TypeError(f"hp_space must return a dict of training arguments, not {type(self._drawn).__name__}.")
        return self._drawn

    def _apply(self, drawn: Mapping[str, object], patcher: Patcher) -> None:
        trainer, before = self._trainer, dict(vars(self._trainer.args))
        unsearched = _global_batch(trainer, self._job.size)
        self._strategy = strategies.choose(trainer, self._job.group)
        self._values = trial_arguments.TrialValues(self._strategy, self._trial, drawn, patcher)
        self._strategy.before_trial(patcher)
        self._is_rescaled = self._active.order.scales_steps and unsearched != _global_batch(trainer, self._job.size)
        is_passed_on = side_effects.may_pass_on(self._functions.hp_space)
        self._watch = FieldWatch(trainer, self._active, drawn, before, is_passed_on, patcher)
        self._rates = RateWatch(trainer, self._active, patcher) if is_passed_on else None
        self._patcher, trainer.control = patcher, TrainerControl()
        internals.isolate_loggers(trainer, patcher)
        patcher.set(trainer, "hp_search_backend", HPSearchBackend.OPTUNA)
        patcher.set(trainer, "hp_space", lambda trial: {})
        patcher.set(trainer, "hp_name", self._folder)
        patches.apply(patches.Scope.TRIAL, self, self._strategy, patcher)
        if self._job.group.size < self._job.size:
            trainer.args.save_on_each_node = False  # a group need not have a local rank 0

    def set_up(self, original: Callable[[object], None], trial: object) -> None:
        self._values.when_built(self._check_and_name)
        self._strategy.set_up_trial(lambda: original(trial), self._patcher)

    def _check_and_name(self) -> None:
        """Only when `model_init` has run are all of the trial's values known, to us and to `hp_name`."""
        self._watch.refuse_misspelt()
        self._folder(self._trial)

    def _folder(self, trial: object) -> str:
        if self._name is None:
            read = set(self._trial.names_read)
            wanted = self._functions.hp_name(self._trial) if self._functions.hp_name else f"run-{self._trial.number}"
            self._trial.names_read.intersection_update(read)  # a value has no effect by being in a name
            self._name = self._active.folder(self._trainer.args.output_dir, wanted)
        return self._name

    def _earlier_checkpoint(self) -> str | None:
        active, output_dir = self._active, self._trainer.args.output_dir
        if not active.order.folders:
            return None
        return trial_trainers.earlier_checkpoint(active, active.earlier_folders(output_dir))

    def on_event(
        self, original: Callable[..., object], event: str, args: TrainingArguments, *rest: object, **kw: object
    ) -> object:
        if event == "on_train_begin":
            self._loggers_open = True
            args.run_name = "-".join(filter(None, [args.run_name, self._name]))
            # Writing the state to a file lists the values, which is no use of them.
            self._trainer.state.trial_params = Watched(self._trial.drawn(), self._trial.names_read)
            if self._rates:
                self._rates.begin()
            self._active.report_again(self._step(self._trainer.state.global_step))
            if self._active.order.leg:
                self._rungs = Rungs(self._active, self._single_objective, self._step, may_skip=True)
                trial_trainers.of(self._active).rungs = self._rungs
        elif event == "on_train_end":
            if not self._is_pruned:
                self._finish()  # after this event, an evaluation would open a second run in each logger
            self._loggers_open = False
        return original(event, args, *rest, **kw)

    # Scoring.

    def _step(self, step: int) -> int:
        """Return the step that the unsearched arguments would have reached on the same rows."""
        own = notes.of(self._trainer).steps_per_epoch
        return comparable_step(step, own, self._unit if self._is_rescaled else None)

    def report(self, original: object, trial: object, step: int, metrics: Metrics) -> None:
        if not step:  # eval_on_start says nothing about the values drawn
            return
        self._last, self._active.metrics = (step, dict(metrics)), dict(metrics)
        self._trainer.objective = objective = self._objective(metrics)
        if not isinstance(objective, list):
            self._active.report_and_prune(objective, self._step(step))
            if self._rungs:
                self._rungs.offer(objective)

    def _single_objective(self, metrics: Metrics) -> float:
        objective = self._objective(metrics)
        assert not isinstance(objective, list)  # the scheduler refuses several directions
        return objective

    def keep_best(self, original: Callable[..., bool], *args: object, **kwargs: object) -> bool:
        is_best = original(*args, **kwargs)
        if is_best and self._trainer.args.load_best_model_at_end and self._last:
            self._best = self._last[1]
        return is_best

    def _evaluate_once(self) -> Metrics:
        self._last = (self._trainer.state.global_step, dict(self._trainer.evaluate()))
        return self._last[1]

    def _scored_metrics(self) -> Metrics | None:
        """Return the evaluation of the weights that the trial ends with. It may date from before a resume."""
        args, state = self._trainer.args, self._trainer.state
        keeps_best = args.load_best_model_at_end and state.best_global_step is not None
        step = state.best_global_step if keeps_best else state.global_step
        if keeps_best and self._best:
            return self._best
        if self._last and self._last[0] == step:
            return self._last[1]
        entries = [
            each for each in state.log_history if each["step"] == step and any(n.startswith("eval_") for n in each)
        ]
        found = {name: value for entry in entries for name, value in entry.items() if name != "step"}
        return found or (self._last[1] if self._last and self._last[0] == state.global_step else None)

    def _objective(self, metrics: Metrics) -> float | list[float]:
        active, args = self._active, self._trainer.args
        active.evaluations = lambda: [scores.measured([metrics], args)]
        if compute := self._functions.compute_objective:
            value = compute(dict(metrics))
        else:
            value = default_compute_objective({name: metrics[name] for name in scores.summed_by_default(metrics)})
        score = self._as_score(value, metrics)
        if active.wants_goal and not isinstance(score, list):
            active.tell_goal(
                goals.of_value(score, active.evaluations()) if compute else scores.default_goal(metrics, args)
            )
        return score

    def _as_score(self, value: object, metrics: Metrics) -> float | list[float]:
        try:
            if len(self._active.order.directions) > 1:
                return [float(each) for each in value]  # type: ignore[attr-defined]
            return float(value[0] if isinstance(value, list | tuple) and len(value) == 1 else value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise TypeError(
                f"The objective must be one number for each direction, not {value!r}. Check compute_objective; the "
                f"metrics are {', '.join(metrics)}."
            ) from None


def _global_batch(trainer: Trainer, ranks: int) -> tuple[int, int]:
    """Return the rows of one forward pass on all ranks together, and the passes in a step."""
    args = trainer.args
    rows = args.train_batch_size * (1 if args.accelerator_config.split_batches else ranks)
    return rows, args.gradient_accumulation_steps


def _steps_per_epoch(trainer: Trainer, ranks: int) -> int | None:
    if not has_length(trainer.train_dataset):
        return None
    rows, accumulation = _global_batch(trainer, 1 if is_presharded(trainer) else ranks)
    whole = math.floor if trainer.args.dataloader_drop_last else math.ceil
    return max(1, math.ceil(whole(len(trainer.train_dataset) / rows) / accumulation))
