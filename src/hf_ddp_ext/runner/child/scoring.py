"""A trial's score: the metric on the validation data, of the model that the script keeps."""

import math
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from optuna.trial import TrialState
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments, set_seed

from hf_ddp_ext.callback import PruningCallback
from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import apply_for_good
from hf_ddp_ext.runner.child import holdout, reloading
from hf_ddp_ext.runner.child.files import ProjectFiles
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.task import Result, Trial
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trainer import calls, strategies
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trials import scores, winner
from hf_ddp_ext.trials.trial_callback import TrialTrainers


class Scorer:
    """Follows all trainers of a trial, outside any subclass's methods. The last one that trains is scored."""

    def __init__(
        self, active: ActiveTrial, trial: Trial, reserved: str | None, source: Source, files: ProjectFiles
    ) -> None:
        self._active = active
        self._trial = trial
        self.metric = trial.metric
        self._files = files
        self._source = source
        self._is_given_its_folder = reserved is not None
        self._script_names_data = source.calls("evaluate", with_arguments=True)
        self._followed: set[type] = set()
        self._validation: object = None
        self._by_step: dict[int, Metrics] = {}
        self._kept: Metrics = {}
        """Those of the model that the training has ended with, on the validation data."""
        self._others: Metrics = {}
        """The training's own logs, and other evaluations unless they go by the validation data's prefix."""
        self._models: list[str] = []
        self._checksum = self._held_out = self._depth = 0
        self._is_training = self._evaluates_itself = self.has_trained = self.can_evaluate = False
        self.is_on_validation = True
        """Whether the evaluation in progress, or else the last one, is on the validation data."""
        own = TrialTrainers.of(active).folders
        own.only_root = trial.root
        if reserved:
            own.reserved = own.next(trial.root)

    def equip(self, trainer: Trainer) -> None:
        trainer.add_callback(_Reporter(self._active, self._trial, self))
        if type(trainer) not in self._followed:
            self._followed.add(type(trainer))
            apply_for_good(type(trainer), "evaluate", partial(self.evaluate, "eval_dataset"))
            apply_for_good(type(trainer), "predict", self.predict)

    # Training.

    def train(self, trainer: Trainer, train: Callable[[], Any]) -> Any:
        wants_validation = self.metric.may_be_of_validation
        if (
            trainer.eval_dataset is None
            and wants_validation
            and not (self._script_names_data or holdout.why_not(trainer))
        ):
            self._held_out = holdout.hold_out(trainer)
        if trainer.eval_dataset is not None:
            self._validation = trainer.eval_dataset
        if (seed := self._trial.fresh_seed) is not None:
            trainer.args.seed = trainer.args.data_seed = seed
            trainer.accelerator.dataloader_config.data_seed = seed
            set_seed(seed)
        self.can_evaluate = wants_validation and trainer.eval_dataset is not None
        self._by_step = {}
        self._is_training = True
        try:
            output = train()
            self._kept = self._metrics_of_kept_model(trainer) if wants_validation else {}
        finally:
            self._is_training = False
        self.has_trained = True
        self._others |= {
            k: v for logs in trainer.state.log_history for k, v in _numbers(logs).items() if not k.startswith("eval_")
        }
        self._keep_weights(trainer)
        return output

    def after_training(self, trainer: Trainer) -> None:
        if not self._is_given_its_folder:
            reloading.after_trial_training(trainer, self._source, self._trial.root, self._active.cleanup)

    def _metrics_of_kept_model(self, trainer: Trainer) -> Metrics:
        """The script may never evaluate it, or may go on to change it."""
        step = scores.step_of_kept_model(trainer)
        known = self._by_step.get(step) or (
            {} if self._by_step and step >= min(self._by_step) else scores.logged_at(trainer, step)
        )
        if known or self._validation is None or self._trial.evaluates_itself:
            return _numbers(known)
        data = None if self._validation is trainer.eval_dataset else self._validation
        return _numbers(scores.evaluate_silently(trainer, data=data))

    def _keep_weights(self, trainer: Trainer) -> None:
        """If the script's later evaluation should make it the best after all, the final run trains it again."""
        trial = self._active.trial
        with calls.call(trainer, "train()") as job:
            strategy = strategies.choose(trainer, job.group)
            if self._trial.keeps_model == "never" or not strategy.can_hold_best:
                return
            job.position.mark("saving the model")
            tensors = strategy.whole_weights()
            if not self._active.is_leader:
                return
            self._checksum = _checksum(tensors, self._checksum)
            folder = Path(trainer.args.output_dir, folders.BEST_MODEL).absolute()
            self._models.append(str(folder))
            unbeaten = math.inf if self.metric.goal == "maximize" else -math.inf
            score = next((self._kept[name] for name in self.metric.spellings if name in self._kept), unbeaten)
            if self._trial.keeps_model == "always" or trial.may_win([score], self._trial.root):
                winner.keep(strategy, folder, tensors)
            trial.note(models=self._models, weights=f"{self._checksum:08x}")

    # Evaluations.

    def evaluate(
        self, keyword: str, original: Callable[..., Any], trainer: Trainer, *args: object, **kwargs: object
    ) -> Any:
        if self._depth:  # a subclass calls its base, or Trainer calls itself for each of several data sets
            return original(trainer, *args, **kwargs)
        data = args[0] if args else kwargs.get(keyword)
        data = trainer.eval_dataset if data is None or isinstance(data, str) else data
        if self._validation is None and keyword == "eval_dataset":
            self._validation = data
        self.is_on_validation = data is self._validation
        self._depth += 1
        try:
            output = original(trainer, *args, **kwargs)
        finally:
            self._depth -= 1
        self._note(trainer, _numbers(getattr(output, "metrics", output) or {}))
        return output

    def predict(self, original: Callable[..., Any], trainer: Trainer, *args: object, **kwargs: object) -> Any:
        return self.evaluate("test_dataset", original, trainer, *args, **kwargs)

    def _note(self, trainer: Trainer, metrics: Metrics) -> None:
        if not self.is_on_validation:
            metrics = {name: value for name, value in metrics.items() if not name.startswith("eval_")}
        if not metrics.keys().isdisjoint(self.metric.spellings):
            self._files.before_scoring()
        if self.is_on_validation and self._is_training:
            self._by_step[trainer.state.global_step] = metrics
        elif self.is_on_validation and self.has_trained:
            self._kept |= metrics
            self._evaluates_itself |= not metrics.keys().isdisjoint(self.metric.spellings)
        elif self._is_training or self.has_trained:
            self._others |= metrics

    # The score.

    def conclude(self, logged: Metrics, result: Result) -> None:
        """`logged` is what the script itself has sent to W&B. It counts only under the metric's very name."""
        result.metrics = self._others | self._kept
        result.held_out = self._held_out
        result.evaluates_itself = self._evaluates_itself
        name = next((name for name in self.metric.spellings if name in result.metrics), None)
        is_trainers = name is not None and name.startswith("eval_") and self.metric.canonical_name == name
        if self.metric.name in logged and not is_trainers:
            name = self.metric.name
            result.metrics[name] = logged[name]
        if name is None:
            # Once a trial has had a score, the name is right, and this trial's values are to blame.
            has_worked = self._active.trial.study.get_trials(states=[TrialState.COMPLETE])
            raise (ValueError if has_worked else SearchRefused)(
                self.why_missing("never logged", [*result.metrics, *logged])
            )
        result.score = result.metrics[name]

    def why_missing(self, verb: str, known: list[str]) -> str:
        names = [name for name in known if not name.endswith(("_runtime", "_per_second"))]
        remedy = " Trainer logs the training loss every --logging_steps steps." if self.metric.is_from_training else ""
        close = nearest(self.metric.canonical_name, known)
        return f"The script {verb} the sweep's metric {self.metric.name!r}.{close}{remedy} It has {', '.join(names)}."


def _numbers(logs: Mapping[str, object]) -> Metrics:
    return {name: float(value) for name, value in logs.items() if isinstance(value, Real) and name != "step"}


def _checksum(tensors: Mapping[str, object], value: int) -> int:
    for tensor in tensors.values():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and isinstance(tensor, torch.Tensor) and tensor.numel():
            value = zlib.crc32(
                tensor.detach().to_dense().reshape(-1).cpu().contiguous().view(torch.uint8).numpy().data, value
            )
    return value


class _Reporter(PruningCallback):
    """Reports the metric during training. Unless trials are to be stopped early, it may also come only afterwards."""

    def __init__(self, active: ActiveTrial, trial: Trial, scorer: Scorer) -> None:
        super().__init__(active.trial, scorer.metric.name)
        self._names = scorer.metric.spellings
        self._scorer = scorer
        self._task = trial

    def on_train_begin(self, args: TrainingArguments, *unused: object, **kwargs: object) -> None:
        super().on_train_begin(args)
        if self._callback and self._callback.scoring:
            self._callback.scoring.looks_early = self._task.looks_early and self._scorer.can_evaluate

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        # The training loss is logged on all ranks at once. What a user's callback logs may not be.
        if self._scorer.metric.is_from_training and logs and "loss" in logs and "learning_rate" in logs:
            super().on_evaluate(args, state, control, logs)

    def on_evaluate(self, *args: TrainingArguments, **kwargs: Mapping[str, float]) -> None:  # type: ignore[override]
        if self._scorer.is_on_validation and not self._scorer.metric.is_from_training:
            super().on_evaluate(*args, **kwargs)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._refuse_if_missing()

    def _refuse_if_missing(self) -> None:
        if self._task.stops_early and self._seen and not self._has_found:
            why = self._scorer.why_missing("has evaluated without", list(dict.fromkeys(self._seen)))
            raise SearchRefused(f"{why} Stopping trials early needs it in each evaluation.")
