"""`tune`: the tuner and the verdict of `hf-ddp tune`, in the user's own process."""

import copy
import dataclasses
import gc
import os
import re
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from accelerate.utils.memory import clear_device_cache
from transformers import Trainer

from hf_ddp_ext import optimization
from hf_ddp_ext.callback import DDPCallback
from hf_ddp_ext.errors import SearchRefused, SetupError
from hf_ddp_ext.experiment import Conclusion, Experiment, settle_metric
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.coordinator.progress import quiet_optuna
from hf_ddp_ext.search.metric import Metric
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import directory, results, storage
from hf_ddp_ext.search.study.digests import Named
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trials.checks import fingerprint
from hf_ddp_ext.trials.scoring import inspection, seeds
from hf_ddp_ext.trials.scoring.score_messages import Score, ScoreRequest, TrainerFacts
from hf_ddp_ext.trials.scoring.scorer import Scorer
from hf_ddp_ext.trials.trial_callback import TrialTrainers
from hf_ddp_ext.tuner import picture
from hf_ddp_ext.tuner.budget import FEWEST_TRAININGS, Budget, seconds_in
from hf_ddp_ext.tuner.plan import Assignment, TunerPlan
from hf_ddp_ext.tuner.referee import Referee
from hf_ddp_ext.tuner.tuner import Start, Tuner
from hf_ddp_ext.tuner.verdict import Verdict

_RATE = "learning_rate"


@dataclass(repr=False)
class TuneResult:
    """What `tune` returns, alike on all ranks. In a notebook it displays as the verdict, with a plot."""

    verdict: Verdict
    values: dict[str, Any]
    """The values that we advise: the trainer's own, unless the verdict's outcome is "better"."""
    study: optuna.Study
    trainer: Trainer | None
    """It has trained with those values. It is None with `no_final_run`."""
    metric: str

    def __repr__(self) -> str:
        return f"{self.verdict.sentence}\nAdvised: {self.values}"

    def _repr_html_(self) -> str:
        return picture.as_html(self.study, self.verdict, self.values, _RATE, self.metric)


def tune(
    make_trainer: Callable[[], Trainer],
    *,
    budget: int | None = None,
    metric: str | None = None,
    goal: str | None = None,
    seeds: int | None = None,
    timeout: float | str | None = None,
    trial_timeout: float | str | None = None,
    no_final_run: bool = False,
    ranks_per_trial: int | None = None,
    study_dir: str | os.PathLike[str] | None = None,
    storage: Any = None,
    study_name: str = "tune",
    allow_changes: bool = False,
) -> TuneResult:
    """Find a better learning rate for the trainer that `make_trainer()` builds, and say whether it really is better.

    All ranks must call it. `make_trainer` must build a new model each time. The options are the flags of `hf-ddp tune`.
    The same call goes on with the same study.
    """
    began = time.time()
    if not callable(make_trainer) or isinstance(make_trainer, Trainer):
        raise TypeError("tune() takes a function that builds a model and its Trainer, and returns that trainer.")
    for name, value, lowest in (("budget", budget, FEWEST_TRAININGS), ("seeds", seeds, 1)):
        if value is not None and not (isinstance(value, int) and value >= lowest):
            raise ValueError(f"{name} must be a whole number, {lowest} or more, and not {value!r}.")
    if goal not in (None, "minimize", "maximize"):
        raise ValueError(f"goal must be 'minimize' or 'maximize', and not {goal!r}.")
    limit, trial_limit = (None if each is None else seconds_in(str(each)) for each in (timeout, trial_timeout))
    name = re.sub(r"\W", "", getattr(make_trainer, "__name__", "")) or "tune"
    folder = Path(study_dir or Path(directory.STUDIES, name)).expanduser().resolve()
    with optimization.searching("tune()") as job:
        given = {"ranks_per_trial": ranks_per_trial, "trial_timeout": trial_limit, "catch": (Exception,)}
        options = Options.parse("tune()", job.size, given | {"allow_changes": allow_changes})
        spending = Budget.for_tuning(budget, seeds, began, limit, has_final_run=not no_final_run)
        tuning = _Tuning(job, make_trainer, Metric(metric or "", goal), folder)
        study, conclusion = tuning.search(options, spending, storage, study_name)
    return tuning.finish(study, conclusion, trains=not no_final_run)


class _Repeat(Exception):
    """A run must begin again with what its scorer has learnt."""


class _Tuning:
    """One call of `tune`. It holds no model between two runs. Its methods are collective."""

    def __init__(self, job: Job, make_trainer: Callable[[], Trainer], metric: Metric, folder: Path) -> None:
        self._job = job
        self._make_trainer = make_trainer
        self._metric = metric
        self._folder = folder
        self._trained_weights: list[weakref.ref[object]] = []
        self._facts, self._own_rate, self._digests = self._probe()
        _free_memory()
        self._say(settle_metric(metric, self._facts, "The trainer", lambda option: f"{option}="))
        self._request = ScoreRequest(metric, self._facts.eval_batch)

    def _say(self, lines: list[str]) -> None:
        if self._job.rank == 0 and lines:
            logger.info("\n".join(lines))

    def _probe(self) -> tuple[TrainerFacts, float, Named]:
        with Patcher() as patcher:
            trainer = self._build(None, patcher)
            own_rate = _rates_of_own_optimizer(trainer) or [trainer.args.learning_rate]
            arguments = fingerprint.of_arguments(trainer.args, self._job.size)
            facts = inspection.describe(trainer)
        return facts, own_rate[0], facts.digests | arguments | {"make_trainer": _digest_of_code(self._make_trainer)}

    def _build(self, request: ScoreRequest | None, patcher: Patcher) -> Trainer:
        """Return a new trainer, with arguments of its own."""
        seeds.seed_run(request, patcher)
        trainer = self._make_trainer()
        if not isinstance(trainer, Trainer):
            raise SetupError(f"make_trainer() must return a Trainer, and has returned {type(trainer).__name__}.")
        weights = [each for each in trainer.model.parameters() if each.requires_grad]
        earlier = {id(each()) for each in self._trained_weights}
        if trainer.state.global_step or (trainer.model_init is None and not earlier.isdisjoint(map(id, weights))):
            raise SearchRefused(
                "make_trainer() returns the same model each time, so each trial would go on from the last one's "
                "weights. Build the model inside it, and leave the training to tune()."
            )
        self._trained_weights = [*map(weakref.ref, weights)]
        trainer.args = copy.copy(trainer.args)
        return trainer

    def search(self, options: Options, budget: Budget, place: Any, name: str) -> tuple[optuna.Study, Conclusion]:
        facts = self._facts
        start = Start({_RATE: self._own_rate}, facts.usual_rate, steps=facts.steps, metric=self._metric.name)
        if budget.is_wide:  # the others are used up when the model and the trainer are built
            start.others = {
                key: used[0] for key, used in facts.in_use.items() if key not in (_RATE, "beta") and "." not in key
            }
        self._plan = plan = TunerPlan([Tuner(start)], [{}], self._metric, budget, not facts.learns_from_rewards)
        self._say(plan.describe())
        experiment = Experiment(self._job, plan, budget, [self._request], options, self._run)
        experiment.removes_checkpoints = True
        options = experiment.options()
        context = SearchContext(digests=self._digests)
        study = self._open(place, name, options.allow_changes) if self._job.rank == 0 else None
        if study:
            plan.arrange(study, options, context)
        found = experiment.search(study, options, context)
        conclusion = experiment.conclude(study, context)
        if conclusion.problem:
            raise RuntimeError(f"{conclusion.problem} {results.last_failure(found)}")
        return found, conclusion

    def _open(self, place: Any, name: str, allows_changes: bool) -> optuna.Study:
        directory.prepare(self._folder, str(place) if isinstance(place, str | os.PathLike) else None, name)
        options = Options(direction=self._metric.goal, study_name=name, load_if_exists=True)
        options.storage = place or self._folder / directory.JOURNAL
        with quiet_optuna():
            study = storage.open_study(options, self._job.progress)
        if allows_changes:
            Referee(study).forget_script()
        self._digests["the metric"] = {"name": self._metric.name}
        return study

    def _run(self, active: ActiveTrial, assignment: Assignment, request: ScoreRequest) -> Score:
        root = str(self._folder)
        TrialTrainers.of(active).folders.only_root = root
        active.folder(root, assignment.folder or f"run-{active.trial.number}", records_root=True)

        def repeat_if_needed() -> None:
            if scorer.must_repeat:
                raise _Repeat

        with Patcher() as patcher:
            scorer = Scorer(request, active, patcher, repeat_if_needed)
            try:
                self._train(assignment.values, request, scorer, patcher, is_trial=True)
            except _Repeat:
                pass
            else:
                return scorer.conclude({}) if active.is_leader else Score(None, {}, scorer.shape)
        _free_memory()
        return Score(None, {}, scorer.shape, must_repeat=True)

    def _train(
        self, values: Mapping[str, Any], request: ScoreRequest, scorer: Scorer, stack: ExitStack, is_trial: bool
    ) -> Trainer:
        with Patcher() as seeding:
            trainer = self._build(request, seeding)
        if is_trial:
            trainer.args.push_to_hub = False
        if not any(isinstance(each, DDPCallback) for each in trainer.callback_handler.callbacks):
            trainer.add_callback(DDPCallback())
        if _RATE in values:
            _scale_own_optimizer(trainer, values[_RATE] / self._own_rate)
        vars(trainer.args).update(values)
        scorer.equip(trainer)
        scorer.train(trainer, trainer.train)
        return trainer

    def finish(self, study: optuna.Study, conclusion: Conclusion, trains: bool) -> TuneResult:
        assert conclusion.advised is not None and conclusion.verdict is not None
        values = {_RATE: self._own_rate, **conclusion.advised.values}
        trainer = None
        final_score = None
        if trains:
            _free_memory()
            with Patcher() as patcher:
                scorer = Scorer(self._request, None, patcher, on_news=lambda: None)
                trainer = self._train(conclusion.advised.values, self._request, scorer, patcher, is_trial=False)
                final_score = scorer.conclude({}).value
        if self._job.rank == 0:
            found = conclusion.as_result(study, self._metric, lambda side: None)
            found = dataclasses.replace(found, values=values, final_score=final_score)
            found.remarks += self._plan.remarks(study)
            found.write(self._folder)
            self._say([conclusion.verdict.sentence, *found.remarks])
        return TuneResult(conclusion.verdict, values, study, trainer, self._metric.name)


def _rates_of_own_optimizer(trainer: Trainer) -> list[float]:
    settings = trainer.optimizer_cls_and_kwargs[1] if trainer.optimizer_cls_and_kwargs else {}
    return inspection.rates_of(trainer.optimizer) or ([settings["lr"]] if "lr" in settings else [])


def _scale_own_optimizer(trainer: Trainer, factor: float) -> None:
    """Scale all rates of an optimizer that the trainer was given, and of its schedule."""
    if trainer.optimizer is None and _rates_of_own_optimizer(trainer):
        kind, settings = trainer.optimizer_cls_and_kwargs
        trainer.optimizer_cls_and_kwargs = (kind, settings | {"lr": settings["lr"] * factor})
    for group in getattr(trainer.optimizer, "param_groups", ()):
        group.update({key: group[key] * factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    if hasattr(trainer.lr_scheduler, "base_lrs"):
        trainer.lr_scheduler.base_lrs = [rate * factor for rate in trainer.lr_scheduler.base_lrs]


def _digest_of_code(function: Callable[..., object]) -> dict[str, str]:
    """Return a digest that no comment changes, and that is compared only within one version of Python."""
    if (code := getattr(function, "__code__", None)) is None:
        return {}
    constants = [each for each in code.co_consts if isinstance(each, int | float | str) and each != function.__doc__]
    digest = zlib.crc32(ascii((code.co_names, constants)).encode())
    return {f"code in Python {sys.version_info[:2]}": f"{digest:08x}"}


def _free_memory() -> None:
    gc.collect()
    clear_device_cache()
