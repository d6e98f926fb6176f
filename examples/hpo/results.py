"""Showing a finished search: a table of its trials, and a plot."""

from pathlib import Path

import optuna
from matplotlib.figure import Figure
from optuna.trial import TrialState

_STYLES = {TrialState.COMPLETE: ("tab:blue", "o", "complete"), TrialState.PRUNED: ("tab:gray", "x", "pruned")}


def table(study: optuna.Study) -> str:
    names = sorted({name for trial in study.trials for name in trial.params})
    rows = [["trial", "state", "objective", "seconds", *names, ""]]
    for trial in study.trials:
        seconds = f"{trial.duration.total_seconds():.0f}" if trial.duration else ""
        remark = "best" if trial.number == study.best_trial.number else trial.user_attrs.get("failure", "")[:70]
        values = [_short(trial.params.get(name)) for name in names]
        rows.append([str(trial.number), trial.state.name.lower(), _short(trial.value), seconds, *values, remark])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _short(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def plot(study: optuna.Study, metric: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, rates = figure.subplots(1, 2, sharey=True)
    for state, (colour, marker, name) in _STYLES.items():
        trials = [trial for trial in study.get_trials(states=[state]) if trial.value is not None]
        for trial in trials:
            steps = sorted(trial.intermediate_values)
            shade = "tab:orange" if trial.number == study.best_trial.number else colour
            curves.plot(
                steps, [trial.intermediate_values[step] for step in steps], color=shade, marker=marker, alpha=0.8
            )
        points = [trial.params["learning_rate"] for trial in trials], [trial.value for trial in trials]
        rates.scatter(*points, color=colour, marker=marker, label=f"{name} ({len(trials)})")
    rates.scatter(
        study.best_params["learning_rate"], study.best_value, color="tab:orange", marker="*", s=200, label="best"
    )
    curves.set(xlabel="step", title="Each trial as it trained")
    curves.set_ylabel(metric, parse_math=False)
    rates.set(xlabel="learning rate", xscale="log", title="Each trial's score")
    rates.legend()
    figure.savefig(path, dpi=110)
