"""`hyperparameter_search` on top of the search core, and the model that the trainer holds afterwards."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import optuna
from transformers import Trainer
from transformers.trainer_utils import BestRun, TrainOutput

from hf_ddp_ext.log import logger, nearest, say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import compat, goals
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.goals import Goal
from hf_ddp_ext.search.on_each_rank import Search
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import digests
from hf_ddp_ext.search.study.describe import best_trials
from hf_ddp_ext.search.study.results import best_runs, findings, why_none_succeeded
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.search.worker.replay_trial import ReplayTrial
from hf_ddp_ext.trainer import calls, strategies
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trials import cleanup, default_space, first_trial, scores, trial_arguments, winner
from hf_ddp_ext.trials.checks import fingerprint, plain_optuna
from hf_ddp_ext.trials.objective import Objective, SearchFunctions, Space

_DATA = {"train_dataset": digests.TRAINING, "eval_dataset": digests.VALIDATION}
_STOCK_PARAMETERS = {
    "hp_space": None,
    "compute_objective": None,
    "n_trials": 20,
    "direction": None,
    "backend": None,
    "hp_name": None,
}


class _Values(dict[str, object]):
    """A `BestRun`'s hyperparameters, which remember how they were turned into arguments."""

    hp_space: Space | None = None
    study: optuna.Study | None = None

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return dict, (dict(self),)


def by_name(args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Return the arguments of a call to `hyperparameter_search`, with Trainer's defaults."""
    given = dict(zip(_STOCK_PARAMETERS, args, strict=False)) | dict(kwargs)
    if given.get("max_trials") is not None:
        given.setdefault("n_trials", None)
    return _STOCK_PARAMETERS | given


def hyperparameter_search(
    trainer: Trainer, given: dict[str, Any], keep: Callable[[optuna.Study], None]
) -> BestRun | list[BestRun]:
    """Collective: run the search. Every rank returns the same best run, or raises naming the same first cause."""
    space = given.pop("hp_space") or default_space.of(trainer)
    functions = SearchFunctions(space, given.pop("compute_objective"), given.pop("hp_name"))
    with calls.call(trainer, "hyperparameter_search()") as job:
        options = Options.parse("hyperparameter_search()", job.size, given)
        _check(trainer, job, options)
        search = Search(job, options, trainer.args.output_dir, as_lines=trainer.args.disable_tqdm)
        if winner.is_held(trainer):
            winner.release(trainer, job)
        elif search.may_be_continued and trainer.state.global_step:
            winner.build_untrained(trainer, job)
        trial_arguments.follow_assignments(trainer)
        trial_arguments.stop_watching(trainer)
        known = _context(trainer, job, options, functions, search.may_be_continued)
        data = {name: getattr(trainer, name) for name in _DATA}
        with Patcher() as patcher:
            patcher.set(trainer, "state", copy.deepcopy(trainer.state))  # the last trial's would differ by rank
            patcher.enter_context(cleanup.without_progress_bars(trainer))

            def objective(active: ActiveTrial) -> object:
                if trainer.model is not None:
                    cleanup.free_model(trainer, job.group)
                return Objective(trainer, functions, active).run()

            study = search.run(objective, known)
        TrainerSession.start_anew(trainer)
        keep(study)
        runs = best_runs(study, search.summary.choices)
        if search.summary.failure or search.summary.preempted or not runs:
            with suppress(Exception):  # model_init may be the very thing that failed, and the first cause matters more
                if not search.summary.preempted:
                    winner.build_untrained(trainer, job)
            search.raise_if_unfinished()
            raise ValueError(why_none_succeeded(study))
        best = [BestRun(**run | {"hyperparameters": _Values(run["hyperparameters"])}) for run in runs]
        for run in best:
            run.hyperparameters.hp_space = space
            run.hyperparameters.study = study
        drawn = winner.load(trainer, job, best_trials(study)[0], partial(apply_values, trainer, job, best[0]))
        trial_arguments.watch_assignments(trainer, drawn)
        TrainerSession.of(trainer).searched_data = {
            name: getattr(trainer, name) for name in _DATA if getattr(trainer, name) is not data[name]
        }
        if job.rank == 0:
            logger.info("\n".join(findings(study)))
        return best if len(study.directions) > 1 else best[0]


def _check(trainer: Trainer, job: Job, options: Options) -> None:
    if trainer.model_init is None:
        raise RuntimeError(
            "A search builds a model for each trial: give Trainer model_init= in place of model=, or build the trainer "
            "inside an objective and search with hf_ddp_ext.optimize."
        )
    strategy = strategies.choose(trainer, job.group)
    in_groups = (options.ranks_per_trial or job.size) < job.size
    used = {"ranks_per_trial": in_groups, "catch": options.catch, "trial_timeout": options.trial_timeout}
    if job.size > 1 and not strategy.manages_batches and (name := next((n for n, on in used.items() if on), None)):
        raise ValueError(
            f"{name} needs DDP, FSDP2 or DeepSpeed, because it replaces the process group, and {strategy.name} keeps "
            "groups of its own. Leave it out."
        )
    if in_groups and is_presharded(trainer):
        raise ValueError(
            "ranks_per_trial needs the whole training data on every rank: with presharded data each trial would "
            "see only its own ranks' shards. Give all ranks the same data set, or leave ranks_per_trial out."
        )


def _context(
    trainer: Trainer, job: Job, options: Options, functions: SearchFunctions, may_be_continued: bool
) -> SearchContext:
    """Collective: return what the search should know about the trainer."""

    def recognize(score: float, metrics: Mapping[str, float]) -> Goal:
        if functions.compute_objective:
            return goals.of_value(score, [scores.measured([metrics], trainer.args)])
        return scores.default_goal(metrics, trainer.args)

    known = SearchContext(recognize=recognize)
    if options.scheduler:
        known.first = first_trial.values_in(functions.hp_space, trainer.args)
    if may_be_continued:
        job.position.mark("the fingerprint of the data and the model")
        known.digests = fingerprint.of_trainer(trainer, job.group) | fingerprint.of_arguments(trainer.args, job.size)
        for name, left in TrainerSession.of(trainer).searched_data.items():
            if getattr(trainer, name) is left:
                known.digests.pop(_DATA[name], None)
    return known


def apply_values(trainer: Trainer, job: Job, best: BestRun, patcher: Patcher) -> trial_arguments.TrialValues:
    """Give the trainer's arguments and `model_init` a finished trial's values, until `patcher` closes."""
    values = best.hyperparameters
    number = int(best.run_id) if str(best.run_id).isdigit() else 0
    study = getattr(values, "study", None)
    trial = ReplayTrial.of(study, number, values) if study else ReplayTrial(values, number)
    space = getattr(values, "hp_space", None)
    if space is None:
        trial.answers.update(values)  # `model_init` may look for what `hp_space` had drawn
    compat.allow_late_stop(patcher)
    drawn = dict(space(trial)) if space else dict(values)
    # A value that joined the space later was not searched in this trial, so the trial had the arguments' own.
    for name, stand_in in trial.missing.items():
        keys = [name] if name in drawn else [key for key, value in drawn.items() if value is stand_in]
        for key in keys:
            del drawn[key]
    return trial_arguments.TrialValues(strategies.choose(trainer, job.group), trial, drawn, patcher)


def train(
    trainer: Trainer,
    stock: Callable[..., TrainOutput],
    resume_from_checkpoint: Any = None,
    trial: object = None,
    *args: Any,
    **kwargs: Any,
) -> TrainOutput:
    """Stand in for Trainer.train, which with a `BestRun` for `trial` trains again with that run's values."""
    if type(trial) is optuna.trial.FrozenTrial and (
        ignored := [name for name, value in trial.params.items() if getattr(trainer.args, name, value) != value]
    ):
        raise ValueError(
            f"train(trial=...) gives an Optuna trial only to model_init, so its {ignored} would not be applied. To "
            "train with its values, pass trial=BestRun(str(trial.number), trial.value, trial.params), or set them in "
            "args."
        )
    if winner.is_held(trainer):
        with calls.call(trainer, "train()") as job:
            winner.release(trainer, job)
    if trainer.args.world_size > 1 and TrainerSession.of(trainer).trial is None:
        with calls.call(trainer, "train()") as job:
            plain_optuna.refuse_different_trials(job.group)
    if not (isinstance(trial, BestRun) or trial_arguments.has_searched(trainer)):
        return calls.train(trainer, stock, resume_from_checkpoint, trial, *args, **kwargs)
    job = calls.job_for(trainer.args)
    trial_arguments.follow_assignments(trainer)
    drawn = None
    with Patcher() as patcher:
        if isinstance(trial, BestRun):
            applied = apply_values(trainer, job, trial, patcher)
            _refuse_unknown_values(trainer, trial, applied)
            drawn = applied.drawn
            trial = None
        else:
            patcher.apply(trainer, "call_model_init", partial(trial_arguments.build_for_generation, trainer))
        if drawn is not None or trainer.model_init is not None:
            strategies.choose(trainer, job.group).renew_accelerator()  # the last one was built for other values
        output = calls.train(trainer, stock, resume_from_checkpoint, trial, *args, **kwargs)
    if drawn is not None:
        winner.HeldWinner(trainer, drawn)
    return output


def _refuse_unknown_values(trainer: Trainer, best: BestRun, applied: trial_arguments.TrialValues) -> None:
    """Raise if a run has a value that would reach neither the arguments nor the model."""
    known = trial_arguments.argument_names(trainer.args)
    unknown = [name for name in best.hyperparameters if name not in known]
    if not unknown:
        return
    if getattr(best.hyperparameters, "hp_space", None):
        if trainer.model_init is None:
            say_once(f"This trainer has no model_init, so {unknown} count only where hp_space makes arguments of them.")
        return
    if trainer.model_init is not None:
        trainer.call_model_init(None)
    if unread := [name for name in unknown if name not in applied.names_read]:
        raise ValueError(
            f"The run's value {unread[0]!r} is no training argument, and model_init does not ask for it."
            f"{nearest(unread[0], known)} Pass the very BestRun that the search returned, which knows its hp_space."
        )
