"""A verdict with a plot of score against rate, as HTML that needs no script and no network."""

import math
from collections.abc import Mapping
from html import escape

import optuna
from optuna.trial import TrialState

from hf_ddp_ext.search.study.describe import listed
from hf_ddp_ext.search.study.records import StudyRecord
from hf_ddp_ext.tuner.verdict import Verdict

_LEFT, _RIGHT, _TOP, _BOTTOM = 90, 490, 50, 200
_BLUE = "#2b7bd6"


def as_html(study: optuna.Study, verdict: Verdict, values: Mapping[str, object], rate: str, metric: str) -> str:
    text = f"<p><b>{escape(verdict.sentence)}</b><br>Advised: <code>{escape(listed(values))}</code></p>"
    ended = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
    scores = {
        trial.params[rate]: trial.value if trial.state == TrialState.COMPLETE else None
        for trial in ended
        if list(trial.params) == [rate]
    }
    own = (StudyRecord.of(study).baseline or {}).get(rate)
    return text + _plot(dict(sorted(scores.items())), own, values.get(rate), rate, metric)


def _plot(scores: Mapping[float, float | None], own: object, advised: object, rate: str, metric: str) -> str:
    """Return the plot as SVG. A rate that was cut, or has diverged, is a cross above the others."""
    known = [score for score in scores.values() if score is not None]
    if not known:
        return ""

    def place(value: float, low: float, high: float, start: int, end: int) -> float:
        return start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)

    def label(x: float, y: float, text: str, anchor: str = "middle") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="currentColor">{escape(text)}</text>'

    logs = [math.log(each) for each in scores]
    line, marks = [], []
    for each, score in scores.items():
        x = place(math.log(each), min(logs), max(logs), _LEFT, _RIGHT)
        names = [name for name, value in (("yours", own), ("advised", advised)) if value == each]
        marks += [label(x, _BOTTOM + 30, f"{each:.2g}"), label(x, _BOTTOM + 44, ", ".join(names))]
        if score is None:
            marks.append(label(x, _TOP - 22, "\u00d7 stopped"))
            continue
        y = place(score, min(known), max(known), _BOTTOM, _TOP)
        line.append(f"{x:.0f},{y:.0f}")
        marks += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{6 if each == advised else 3}" fill="{_BLUE}"/>']
        marks += [label(x, y - 10, f"{score:.3g}")]
    axes = f'<path d="M{_LEFT - 40} 20V{_BOTTOM + 14}H{_RIGHT + 40}" fill="none" stroke="gray"/>'
    titles = [label(_LEFT - 40, 12, metric, "start"), label((_LEFT + _RIGHT) / 2, _BOTTOM + 62, rate)]
    curve = f'<polyline points="{" ".join(line)}" fill="none" stroke="{_BLUE}"/>'
    body = "".join([axes, curve, *marks, *titles])
    return f'<svg width="560" height="270" font-size="11" font-family="sans-serif">{body}</svg>'
