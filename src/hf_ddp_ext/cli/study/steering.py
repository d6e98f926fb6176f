"""`hf-ddp study stop` and `add`. Both only write to the storage, which a job reads before each trial."""

import json
import math
from contextlib import suppress

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from hf_ddp_ext.cli.study.summary import running_jobs
from hf_ddp_ext.cli.study.usage import UsageError
from hf_ddp_ext.log import name_ranks, nearest
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study import choices, jobs
from hf_ddp_ext.search.study.describe import printable
from hf_ddp_ext.search.study.records import TrialRecord


def stop(study: optuna.Study) -> str:
    # A job on another host that looks dead is asked too, since that host's clock may be wrong.
    if ids := [name for name, lease in jobs.leases(study).items() if jobs.is_known_alive(lease) is not False]:
        jobs.ask_to_stop(study, ids)
    if count := len(running_jobs(study)):
        who = "The job" if count == 1 else f"Each of the {count} jobs"
        return f"{who} will finish its running trials, start no more, and return normally."
    plain = (
        " Plain Optuna workers cannot be stopped from here." if study.get_trials(False, [TrialState.RUNNING]) else ""
    )
    return f"No job is running, so there is nothing to stop.{plain}"


def end_trial(study: optuna.Study, number: int) -> str:
    running = [trial.number for trial in study.get_trials(False, [TrialState.RUNNING]) if TrialRecord.of(trial).job]
    if number not in running or not running_jobs(study):
        others = (
            f"Running: {name_ranks(running, 'trial')}." if running and running_jobs(study) else "No job runs any trial."
        )
        raise UsageError(f"Trial {number} is not running. {others}")
    jobs.ask_to_end_trial(study, number)
    return f"Trial {number} will end within a few seconds, or if it is paused when it goes on. The search goes on."


def add(study: optuna.Study, words: list[str]) -> str:
    """Queue a trial. Its values are checked first, because one that the objective cannot draw would end the search."""
    trials = study.get_trials(deepcopy=False)
    known = {name: distribution for trial in trials for name, distribution in trial.distributions.items()}
    if not known:
        raise UsageError(
            "No trial has drawn a value yet, so these cannot be checked. Try again when the first trial has begun."
        )
    values: dict[str, object] = {}
    for word in words:
        name, text = _split(word, known)
        if name in values:
            raise UsageError(f"{name!r} is given twice. Run the command once for each trial.")
        values[name] = _parse(name, text, known[name])
    grid = compat.grid_names(trials)
    if missing := [name for name in grid if name in known and name not in values]:
        raise UsageError(
            f"This study searches a grid, so a trial needs every value. Add {', '.join(map(repr, missing))}."
        )
    compat.enqueue(study, values, beside_a_grid=bool(grid))
    listed = printable(", ".join(f"{name}={value}" for name, value in values.items()))
    if any(not job.stopping for job in running_jobs(study)):
        return f"Queued a trial with {listed}. It is the next to start, and counts as one of the job's trials."
    return f"Queued a trial with {listed}. It starts when the search is resumed with room for another trial."


def _split(word: str, known: dict[str, BaseDistribution]) -> tuple[str, str]:
    for name in sorted(known, key=len, reverse=True):  # a name may itself contain "="
        if word.startswith(f"{name}="):
            return name, word[len(name) + 1 :]
    name, equals, _ = word.partition("=")
    if not equals or not name:
        raise UsageError(f"{word!r} is not NAME=VALUE. Write it without spaces, as in learning_rate=1e-4.")
    listed = ", ".join(map(repr, known))
    raise UsageError(f"No trial has drawn {name!r}.{nearest(name, known)} The study's values are {listed}.")


def _parse(name: str, text: str, distribution: BaseDistribution) -> object:
    if isinstance(distribution, CategoricalDistribution):
        return _choice(name, text, list(distribution.choices))
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    is_whole = isinstance(distribution, IntDistribution)
    number = math.nan
    with suppress(ValueError):
        number = float(text)
    if not (math.isfinite(number) and compat.contains(distribution, number)):
        steps = (
            f", in steps of {distribution.step:g}"
            if distribution.step and (distribution.step, is_whole) != (1, True)
            else ""
        )
        kind = "whole number" if is_whole else "number"
        raise UsageError(
            f"{name!r} takes a {kind} from {distribution.low:g} to {distribution.high:g}{steps}, not {text!r}."
        )
    return round(number) if is_whole else number


def _choice(name: str, text: str, offered: list[object]) -> object:
    """Take a choice as `status` prints it, or in another spelling of the same value: 1e-5, true, [1,2]."""
    for choice in sorted(offered, key=lambda choice: not isinstance(choice, str)):
        if text == str(choice):
            return choice
    for read in (float, json.loads):
        with suppress(ValueError, RecursionError):
            if (index := choices.position(offered, read(text))) is not None:
                return offered[index]
    raise UsageError(f"{name!r} takes one of {', '.join(map(repr, offered))}, not {text!r}.")
