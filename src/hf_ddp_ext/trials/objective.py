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
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, Paused
from hf_ddp_ext.search.worker.shared_trial import Watched
from hf_ddp_ext.trainer import strategies
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trials import scores, trial_arguments, winner
from hf_ddp_ext.trials.checks import side_effects
from hf_ddp_ext.trials.checks.unused_fields import FieldWatch
from hf_ddp_ext.trials.cleanup import free_model
from hf_ddp_ext.trials.trial_callback import Scoring, TrialCallback
from hf_ddp_ext.trials.trial_folders import NamedFolder

Space = Callable[[optuna.trial.BaseTrial], Mapping[str, object]]


@dataclass
class SearchFunctions:
    """The functions that the user gave to `hyperparameter_search`."""

    hp_space: Space
    compute_objective: Callable[[Metrics], object] | None
    hp_name: Callable[[optuna.trial.BaseTrial], str] | None


class Objective:
    """Draws a trial's values, trains the user's trainer with them, and scores the weights that it ends with."""

    def __init__(self, trainer: Trainer, functions: SearchFunctions, active: ActiveTrial) -> None:
        self._trainer = trainer
        self._functions = functions
        self._active = active
        self._job = active.job
        self._trial = active.trial
        self._folder = NamedFolder(active, trainer.args.output_dir, functions.hp_name)
        self._last: tuple[int, Metrics] | None = None
        self._best: Metrics | None = None
        self._score: float | list[float] | None = None

    def run(self) -> float | list[float]:
        trainer = self._trainer
        active = self._active
        TrainerSession.start_anew(trainer)
        self._callback = TrialCallback(trainer, active, self._folder)
        active.cleanup.callback(free_model, trainer, self._job.group)
        self._patcher = active.cleanup.enter_context(Patcher())
        watch = self._apply(self._draw())
        try:
            trainer.train(trial=self._trial)
        except Paused:
            watch.conclude()
            raise
        score = self._finish()
        watch.conclude()
        return score

    def _draw(self) -> Mapping[str, object]:
        self._job.position.mark("hp_space")
        drawn = self._functions.hp_space(self._trial)
        if not hasattr(drawn, "items"):
            raise TypeError(f"hp_space must return a dict of training arguments, not {type(drawn).__name__}.")
        return drawn

    def _apply(self, drawn: Mapping[str, object]) -> FieldWatch:
        trainer = self._trainer
        patcher = self._patcher
        ranks = self._job.size
        before = dict(vars(trainer.args))
        unsearched_batch = _global_batch(trainer, ranks)
        unsearched_steps = _steps_per_epoch(trainer, ranks)
        self._strategy = strategies.choose(trainer, self._job.group)
        self._values = trial_arguments.TrialValues(self._strategy, self._trial, drawn, patcher)
        self._strategy.before_trial(patcher)
        # Steps are reported as those that the unsearched arguments would have taken on the same rows.
        unit = unsearched_steps if unsearched_batch != _global_batch(trainer, ranks) else None
        self._scoring = Scoring(self._single_objective, lambda steps_per_epoch: unit, may_skip_evaluations=True)
        is_passed_on = side_effects.may_pass_on(self._functions.hp_space)
        self._watch = FieldWatch(trainer, self._active, drawn, before, is_passed_on, patcher)
        trainer.control = TrainerControl()
        patcher.set(trainer, "hp_search_backend", HPSearchBackend.OPTUNA)
        patcher.set(trainer, "hp_space", lambda trial: {})
        patcher.set(trainer, "hp_name", self._folder.name)
        patcher.apply(trainer, "_hp_search_setup", self.set_up)
        patcher.apply(trainer, "_report_to_hp_search", self.report)
        patcher.apply(trainer, "_determine_best_metric", self.keep_best)
        patcher.apply(trainer, "callback_handler.call_event", self.on_event)
        return self._watch

    def set_up(self, original: Callable[..., None], *args: object, **kw: object) -> None:
        self._values.when_built(self._check_and_name)
        self._strategy.set_up_trial(lambda: original(*args, **kw), self._patcher)

    def _check_and_name(self) -> None:
        """Check, record and name the trial. All of its values are known only when `model_init` has run."""
        self._watch.refuse_misspelt()
        if self._active.is_leader:
            self._trial.note(arguments=list(map(str, self._values.drawn)), built=self._values.built)
        self._folder.name()

    def on_event(
        self, original: Callable[..., object], event: str, args: TrainingArguments, *rest: object, **kw: object
    ) -> object:
        if event == "on_train_begin":
            self._callback.scoring = self._scoring
            args.run_name = "-".join(filter(None, [args.run_name, self._folder.name()]))
            # Writing the state to a file lists the values, which is no use of them.
            self._trainer.state.trial_params = Watched(self._trial.drawn(), self._trial.names_read)
        elif event == "on_train_end":
            self._finish()  # after this event, an evaluation would open a second run in each logger
        return original(event, args, *rest, **kw)

    # Scoring.

    def _finish(self) -> float | list[float]:
        """Collective: score the weights that the training has ended with, and keep them if they may win."""
        if self._score is None:
            metrics = self._scored_metrics() or self._evaluate_once()
            self._active.metrics = metrics
            self._score = self._objective(metrics)
            self._keep_weights(self._score if isinstance(self._score, list) else [self._score])
        return self._score

    def _keep_weights(self, values: list[float]) -> None:
        trainer = self._trainer
        active = self._active
        strategy = self._strategy
        root = trainer.args.output_dir
        path = trainer.state.best_model_checkpoint
        # A sharded checkpoint can be loaded only from a disk that all ranks share.
        if strategy.is_sharded or not (trainer.args.load_best_model_at_end and path):
            may_win = active.ask_once("the best trial", lambda: self._trial.may_win(values, os.path.abspath(root)))
            if not (may_win and strategy.can_hold_best):
                return
            self._job.position.mark("saving the best model")
            path = Path(root, self._folder.name(), folders.BEST_MODEL)
            winner.keep(strategy, path, strategy.whole_weights())
        active.best_checkpoint = (os.path.relpath(path, root), socket.gethostname(), self._job.rank)

    def report(self, original: object, trial: object, step: int, metrics: Metrics) -> None:
        if not step:  # eval_on_start says nothing about the values drawn
            return
        self._last = (step, dict(metrics))
        self._active.metrics = dict(metrics)
        objective = self._objective(metrics)
        self._trainer.objective = objective
        if not isinstance(objective, list):
            self._callback.report(objective)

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
        step = scores.step_of_kept_model(self._trainer)
        if self._best:
            return self._best
        last_step, last = self._last or (None, None)
        if last_step == step:
            return last
        return scores.logged_at(self._trainer, step) or (last if last_step == self._trainer.state.global_step else None)

    def _objective(self, metrics: Metrics) -> float | list[float]:
        active = self._active
        args = self._trainer.args
        if compute := self._functions.compute_objective:
            value = compute(dict(metrics))
        else:
            value = default_compute_objective({name: metrics[name] for name in scores.summed_by_default(metrics)})
        score = self._as_score(value, metrics)
        if active.wants_goal and not isinstance(score, list):
            active.tell_goal(
                goals.of_value(score, [scores.measured([metrics], args)])
                if compute
                else scores.default_goal(metrics, args)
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
