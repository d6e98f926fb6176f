"""What a search has found. The end of a search, `hf-ddp study status` and the report all begin with these lines."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext import masking
from hf_ddp_ext.search.study import choices, effects, folders
from hf_ddp_ext.search.study.describe import best_trials, printable, shown_path
from hf_ddp_ext.search.study.final_record import FinalRecord
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord

_MOST_BEST = 5
_EDGE = 0.05
"""A value lies at the edge if it is within this share of its range from an end."""


def best_runs(study: optuna.Study, known_choices: Mapping[str, list[object]]) -> list[dict[str, Any]]:
    """Describe the best trials as `BestRun` does. A choice that a storage has turned into a list is a tuple again."""

    def original(name: str, value: object) -> object:
        index = choices.position(known_choices.get(name, ()), value)
        return value if index is None else known_choices[name][index]

    return [
        {
            "run_id": str(trial.number),
            "objective": trial.values if len(study.directions) > 1 else trial.value,
            "hyperparameters": {name: original(name, value) for name, value in trial.params.items()},
        }
        for trial in best_trials(study)
    ]


def why_none_succeeded(study: optuna.Study) -> str:
    causes: dict[str, list[int]] = {}
    for trial in study.get_trials(deepcopy=False):
        cause = trial.user_attrs.get("failure") if trial.state == TrialState.FAIL else None
        causes.setdefault(cause or trial.state.name.lower(), []).append(trial.number)
    lines = [f"\n  trial {', '.join(map(str, numbers))}: {cause}" for cause, numbers in list(causes.items())[:10]]
    return "No trial succeeded." + ("".join(lines) or " None ran: check n_trials, max_trials and timeout.")


def last_failure(study: optuna.Study) -> str:
    failed = study.get_trials(deepcopy=False, states=[TrialState.FAIL])
    return "\n".join(failed[-1].user_attrs.get(name, "") for name in ("failure", "traceback")) if failed else ""


def findings(study: optuna.Study) -> list[str]:
    """Return the verdict or the gain, the best values, the model's folder, the command, and then any hints."""
    record = StudyRecord.of(study)
    best = best_trials(study)
    verdict = verdict_of(study)
    if record.no_winner or not best:
        return [printable(record.no_winner or (verdict["sentence"] if verdict else "No trial is complete yet."))]
    lines = [_about(trial) for trial in best[:_MOST_BEST]]
    if len(best) > _MOST_BEST:
        lines.append(f"{len(best) - _MOST_BEST} more trials are on the Pareto front.")
    if len(study.directions) == 1:
        complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        lines = [*([verdict["sentence"]] if verdict else _gain(study, best[0])), *lines]
        lines += [*_where(study, best[0]), *_edges(best[0], complete), *effects.hints(complete)]
    return [printable(line) for line in lines]


def verdict_of(study: optuna.Study) -> dict[str, Any] | None:
    """Return the stored verdict, unless a later trial has beaten the one that it is about."""
    verdict = StudyRecord.of(study).verdict
    return verdict if verdict and _is_current(study, verdict.get("best", [verdict["trial"]])) else None


def _is_current(study: optuna.Study, best: list[int]) -> bool:
    return best == [trial.number for trial in best_trials(study)]


def advice_of(study: optuna.Study) -> dict[str, Any] | None:
    advice = StudyRecord.of(study).advice
    return advice if advice and _is_current(study, advice["best"]) else None


def command_of(study: optuna.Study) -> str | None:
    """Return the command that we advise: the best trial's, unless a verdict has rejected its values."""
    if advice := advice_of(study):
        return str(advice["command"])
    verdict = verdict_of(study)
    is_rejected = verdict is not None and verdict["outcome"] != "better"
    return None if is_rejected else next((TrialRecord.of(trial).command for trial in best_trials(study)), None)


def final_run_of(study: optuna.Study) -> FinalRecord | None:
    """Return the final run, if it has ended and had the values that we advise."""
    advice = advice_of(study)
    final = FinalRecord.of(study)
    return final if advice and final and final.has_ended and final.digest == advice["digest"] else None


def baseline_of(study: optuna.Study) -> FrozenTrial | None:
    """Return the last try of the trial that has the user's own values."""
    values = StudyRecord.of(study).baseline
    if not values:
        return None
    queued = [(trial, trial.system_attrs.get("fixed_params", {})) for trial in study.get_trials(deepcopy=False)]
    first = next((trial for trial, given in queued if choices.as_stored(given) == choices.as_stored(values)), None)
    token = first and TrialRecord.of(first).token
    return next((trial for trial, _ in reversed(queued) if token and TrialRecord.of(trial).token == token), first)


def _about(trial: FrozenTrial) -> str:
    """The values are given in full, so that they can be copied."""
    values = ", ".join(f"{name}={value}" for name, value in trial.params.items())
    scores = ", ".join(f"{score:.6g}" for score in trial.values)
    return f"Best: trial {trial.number} scored {scores}" + (values and f" with {values}")


def _gain(study: optuna.Study, best: FrozenTrial) -> list[str]:
    baseline = baseline_of(study)
    if baseline is None or baseline.state != TrialState.COMPLETE:
        return []
    if baseline.value == best.value:
        return ["No trial has beaten your own values."]
    gain = abs(best.values[0] - baseline.values[0])
    return [f"The best trial leads your own values ({baseline.value:.6g}) by {gain:.3g}. Some of that may be luck."]


def _where(study: optuna.Study, best: FrozenTrial) -> list[str]:
    record = TrialRecord.of(best)
    advice = advice_of(study)
    is_advised = advice is None or advice["trial"] == best.number
    lines = []
    if final := final_run_of(study):
        rows = ", on other validation rows, since the script seeds no split" if final.has_other_rows else ""
        score = "has no score of its own" if final.score is None else f"scored {float(final.score):.6g}{rows}"
        lines.append(f"The final run{'' if is_advised else ', with the advised values,'} {score}.")
        if final.model and final.is_intact():
            lines.append(f"Its model: {shown_path(Path(final.model))}")
        else:
            lines.append("Its model has since been changed or removed." if final.model else "It has saved no model.")
    elif own := folders.of_record(record):
        lines.append(f"Its folder: {shown_path(Path(own[-1].root or record.keeps_model_in or '', own[0].name))}")
    if command := command_of(study):
        secret = f" ({masking.MASK} stands for a token or a password)" if masking.MASK in command else ""
        lines += [f"To train with {'these' if is_advised else 'the advised'} values again{secret}:", f"  {command}"]
    return lines


def _edges(best: FrozenTrial, complete: Sequence[FrozenTrial]) -> list[str]:
    lines = []
    for name, distribution in best.distributions.items():
        if len({str(trial.params.get(name)) for trial in complete}) < 2:
            continue
        if end := _edge_of(distribution, best.params[name]):
            lines.append(
                f"{name}={best.params[name]:g} lies at the {end} edge of its range. A wider range may do better."
            )
    return lines


def _edge_of(distribution: optuna.distributions.BaseDistribution, value: Any) -> str | None:
    """Nothing lies beyond a lower bound of 0, such as no weight decay."""
    if isinstance(distribution, CategoricalDistribution):
        numbers: list[Any] = [each for each in distribution.choices if type(each) in (int, float)]
        if len(numbers) < max(3, len(distribution.choices)):
            return None
        low, high = min(numbers), max(numbers)
        place = {low: 0.0, high: 1.0}.get(value, 0.5)
    elif isinstance(distribution, FloatDistribution | IntDistribution) and distribution.high > distribution.low:
        scale = math.log if distribution.log else float
        low, high = distribution.low, distribution.high
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
    else:
        return None
    return "upper" if place >= 1 - _EDGE else "lower" if place <= _EDGE and low != 0 else None
