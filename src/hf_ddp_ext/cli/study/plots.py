"""The report's figures. Optuna draws them, from a copy of the study in which users' text cannot be taken for markup."""

import html
import math
import warnings
from collections.abc import Iterator, Sequence

import optuna
from optuna import visualization
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from plotly.graph_objects import Figure

from hf_ddp_ext.cli.study.summary import Summary, scores_of
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.describe import printable, short

MOST_CURVES = 100
_BEST, _COMPLETE, _UNFINISHED = "#e8710a", "#1f77b4", "#9aa0a6"

Section = tuple[str, str, list[Figure]]
"""A heading, a sentence on how to read the figures or why there are none, and the figures."""


def sections(summary: Summary) -> list[Section]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        found = [*_curves(summary), _scores(summary), _importances(summary)]
    for figure in (figure for *_, figures in found for figure in figures):
        figure.update_layout(title=None, template="plotly_white", margin={"l": 60, "r": 30, "t": 30, "b": 50})
        figure.update_xaxes(exponentformat="e").update_yaxes(exponentformat="e")  # 1e-5, and not 10 micro
    return found


def _label(text: str) -> str:
    """Plotly reads some HTML tags and $...$ in labels, and fills in %{...} in hover texts."""
    return html.escape(printable(text), quote=False).replace("%", "&#37;").replace("$", "&#36;")


def _copy(trials: Sequence[FrozenTrial], objective: int, direction: StudyDirection) -> optuna.Study:
    """Return a study of one objective in which these trials are complete, in the same order but numbered from 0."""
    copies = []
    for trial in trials:
        params: dict[str, object] = {}
        distributions: dict[str, BaseDistribution] = {}
        for name, distribution in trial.distributions.items():
            value = trial.params[name]
            if isinstance(distribution, CategoricalDistribution):
                value = _label(str(value))
                distribution = CategoricalDistribution([*map(_label, _texts(distribution))])
            params[_label(name)] = value
            distributions[_label(name)] = distribution
        copy = optuna.trial.create_trial(value=scores_of(trial)[objective] if scores_of(trial) else 0)
        copy.params = params
        copy.distributions = distributions
        copy.intermediate_values = trial.intermediate_values
        copies.append(copy)
    return compat.StudyCopy("report", [direction], copies, {}, None).open()


def _texts(distribution: CategoricalDistribution) -> list[str]:
    return list(dict.fromkeys(map(str, distribution.choices)))


def _scored(summary: Summary, objective: int, *states: str) -> list[FrozenTrial]:
    """Return the trials that have a finite score. The best comes last, so that it is drawn on top."""
    trials = [trial for trial in reversed(summary.ranked()) if summary.states[trial.number] in states]
    return [trial for trial in trials if scores_of(trial) and math.isfinite(scores_of(trial)[objective])]


def _colour(summary: Summary, trial: FrozenTrial) -> str:
    if any(trial is best for best in summary.best):
        return _BEST
    return _COMPLETE if trial.state == TrialState.COMPLETE else _UNFINISHED


def _curves(summary: Summary) -> Iterator[Section]:
    if len(summary.metrics) > 1:
        return  # Optuna takes no reports from a trial with several objectives
    reporting = [trial for trial in summary.ranked() if trial.intermediate_values]
    if not reporting:
        yield "Learning curves", "No trial has reported a value during its training.", []
        return
    trials = reporting[:MOST_CURVES][::-1]  # the best is drawn last, on top
    figure = visualization.plot_intermediate_values(_copy(trials, 0, summary.directions[0]))
    for trace, trial in zip(figure.data, trials, strict=True):
        trace.update(name=f"trial {trial.number}", line_color=_colour(summary, trial))
    figure.update_layout(xaxis_title="step", yaxis_title=_label(summary.metrics[0]))
    some = f" These are the best {MOST_CURVES} of {len(reporting)}." if len(reporting) > MOST_CURVES else ""
    yield (
        "Learning curves",
        f"The best trial is orange, other complete ones are blue, and the rest grey.{some}",
        [figure],
    )


def _scores(summary: Summary) -> Section:
    figures = []
    for objective, (metric, direction) in enumerate(zip(summary.metrics, summary.directions, strict=True)):
        trials = _scored(summary, objective, "complete", "pruned", "paused")
        study = _copy(trials, objective, direction)
        for name in sorted({name for trial in trials for name in trial.params}):
            figure = visualization.plot_slice(study, [_label(name)], target_name=_label(metric))
            shown = [trials[number] for number in figure.data[0].marker.color]  # Optuna colours by number
            marker = {"color": [_colour(summary, trial) for trial in shown], "showscale": False, "size": 10}
            marker["symbol"] = ["circle" if trial.state == TrialState.COMPLETE else "x" for trial in shown]
            if isinstance(distribution := shown[0].distributions[name], CategoricalDistribution):
                ticks = [_label(short(text, 24)) for text in _texts(distribution)]
                figure.update_xaxes(tickvals=list(range(len(ticks))), ticktext=ticks)
            figures.append(figure.update_traces(marker=marker, hovertext=[f"trial {each.number}" for each in shown]))
    note = "A cross is a trial that was pruned or paused, at the last value that it reported."
    return "Score against each value", note if figures else "No trial has both a value and a score yet.", figures


def _importances(summary: Summary) -> Section:
    figures = []
    note = "Importances need at least two complete trials that differ in a value and in their score."
    for objective, (metric, direction) in enumerate(zip(summary.metrics, summary.directions, strict=True)):
        trials = _scored(summary, objective, "complete")
        shared = set.intersection(*(set(trial.params) for trial in trials)) if trials else set()
        varied = sorted(_label(name) for name in shared if len({str(trial.params[name]) for trial in trials}) > 1)
        if not varied or len({trial.values[objective] for trial in trials}) < 2:
            continue
        # The default of Optuna 5. That of Optuna 4 needs scikit-learn.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator()
        figure = visualization.plot_param_importances(_copy(trials, objective, direction), evaluator, varied)
        title = f"importance for {_label(metric)}"
        figures.append(figure.update_layout(xaxis_title=title, yaxis={"title": None, "type": "category"}))
        note = (
            f"By PED-ANOVA, from the {len(trials)} complete trials, for the values that all of them drew. "
            "With few trials it is only a hint."
        )
    return "Importances", note, figures
