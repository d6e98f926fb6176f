"""One trial of `hyperparameter_search`: an objective that trains the user's trainer with the values drawn."""

import math
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import optuna
from transformers import Trainer, TrainerControl, TrainingArguments
from transformers.trainer_utils import HPSearchBackend, default_compute_objective, has_length

from hf_ddp_ext.log import nearest, say_once
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.active_trial import ActiveTrial, PrunedTogether
from hf_ddp_ext.trainer import notes, patches, strategies, trial_arguments, trial_trainers
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.evaluation import Metrics
from hf_ddp_ext.trainer.pruning import comparable_step
from hf_ddp_ext.trainer.rungs import Rungs
from hf_ddp_ext.trainer.train_data import is_presharded
from hf_ddp_ext.trainer.unused_fields import FieldWatch

Space = Callable[[optuna.trial.BaseTrial], Mapping[str, object]]

# Stock's default objective would add these to the score.
_BOOKKEEPING = ("_model_preparation_time", "_jit_compilation_time", "num_input_tokens_seen", "_delta")
_HIGHER_IS_BETTER = (
    *("acc", "f1", "precision", "recall", "auc", "bleu", "rouge", "meteor", "exact_match", "matthews", "mcc"),
    *("pearson", "spearman", "ndcg", "mrr", "iou", "r2"),
)


@dataclass
class SearchFunctions:
    """The functions that the user gave to `hyperparameter_search`."""

    hp_space: Space
    compute_objective: Callable[[Metrics], object] | None
    hp_name: Callable[[optuna.trial.BaseTrial], str] | None


class TrainerTrial:
    """Trains and scores one trial. The methods that take `original` are the handlers named in `patches.py`."""

    def __init__(self, trainer: Trainer, functions: SearchFunctions, watch: FieldWatch, active: ActiveTrial) -> None:
        self._trainer, self._functions, self._watch, self._active = trainer, functions, watch, active
        self._job, self._trial = active.job, active.trial
        self._unit = _steps_per_epoch(trainer, self._job.size)
        self._name: str | None = None
        self._loggers_open = self._is_pruned = False
        self._last: tuple[int, Metrics] | None = None
        self._best: Metrics | None = None
        self._rungs: Rungs | None = None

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
            raise
        active.metrics = metrics = self._scored_metrics() or self._evaluate_once()
        if trainer.args.load_best_model_at_end and (best := trainer.state.best_model_checkpoint):
            active.best_checkpoint = (
                os.path.relpath(best, trainer.args.output_dir),
                socket.gethostname(),
                self._job.rank,
            )
        score = self._objective(metrics)
        self._watch.conclude(active, self._values.read_by_model_init)
        return score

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
        self._watch.start(drawn, before, patcher)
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
        known = trial_arguments.argument_names(self._trainer.args)
        for name in self._drawn:
            if self._active.is_leader and name not in known and name not in self._values.read_by_model_init:
                say_once(
                    f"hp_space returns {name!r}, which is not a training argument and is not used by model_init, so "
                    f"it changes nothing.{nearest(name, known)}"
                )
        self._folder(self._trial)

    def _folder(self, trial: object) -> str:
        if self._name is None:
            wanted = self._functions.hp_name(self._trial) if self._functions.hp_name else f"run-{self._trial.number}"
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
            self._active.report_again(self._step(self._trainer.state.global_step))
            if self._active.order.leg:
                self._rungs = Rungs(self._active, self._single_objective, self._step, may_skip=True)
                trial_trainers.of(self._active).rungs = self._rungs
        elif event == "on_train_end":
            if not (self._is_pruned or self._scored_metrics()):
                self._evaluate_once()  # after this event it would open a second run in each logger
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
        is_best, state = original(*args, **kwargs), self._trainer.state
        if is_best and self._trainer.args.load_best_model_at_end and self._last:
            self._best = self._last[1]
            state.best_global_step = state.global_step  # transformers 4 leaves it unset for save_strategy="best"
            self._trainer.control.should_save = True  # the score must belong to weights that exist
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
        if self._functions.compute_objective:
            value = self._functions.compute_objective(dict(metrics))
        else:
            metrics = {name: value for name, value in metrics.items() if not name.endswith(_BOOKKEEPING)}
            self._check_direction(metrics)
            value = default_compute_objective(metrics)
        try:
            if len(self._active.order.directions) > 1:
                return [float(each) for each in value]  # type: ignore[attr-defined]
            return float(value[0] if isinstance(value, list | tuple) and len(value) == 1 else value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise TypeError(
                f"The objective must be one number for each direction, not {value!r}. Check compute_objective; the "
                f"metrics are {', '.join(metrics)}."
            ) from None

    def _check_direction(self, metrics: Metrics) -> None:
        rising = [name for name in metrics if any(word in name.lower() for word in _HIGHER_IS_BETTER)]
        scored = [name for name in metrics if name != "epoch" and not name.endswith(("_runtime", "_per_second"))]
        maximizes = self._active.order.directions[0] == "maximize"
        if self._active.is_leader and rising and not maximizes:
            say_once(
                f"The default objective is the sum of the metrics, and this search will minimize it, although higher "
                f"is better for {rising[0]}. Pass direction='maximize', or compute_objective."
            )
        elif self._active.is_leader and scored == ["eval_loss"] and maximizes:
            say_once("This search will maximize eval_loss. Pass direction='minimize', or compute_objective.")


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
