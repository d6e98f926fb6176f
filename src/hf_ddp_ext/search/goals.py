"""What is known about a score: which metric it is, and whether higher is better."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean

_HIGHER = (
    r"acc|accuracy|accuracies|f\d+|f_?(score|measure|beta)|(macro|micro)f1|precision|recall|specificity|sensitivity"
    r"|(roc)?auc|auroc|au?prc?|m?ap|mar|(sacre)?bleu(rt)?|rouge\w*?|meteor|chrf|cider|comet|bert_?score|sari|em"
    r"|exact(_?match)?|matthews|mcc|kappa|qwk|pearsonr?|spearmanr?|kendall(tau)?|corr|correlation|r2|ndcg|mrr|hits?"
    r"|m?iou|jaccard|dice|psnr|ssim|rewards?|win_?rate|pass(_?rate)?|success|correct|(log_?)?likelihood"
    r"|neg(ative)?_(mse|(log_)?loss|(root_)?mean_[a-z_]+)"
)
_LOWER = (
    r"(log)?loss(es)?|err|errors?|wer|cer|eer|ter|r?mse|rmsle|mae|s?mape|perplexity|ppl|nll|bpb|bpc|fid|ece|brier"
    r"|cross_?entropy|distance|latency|neg(ative)?_log_?likelihood"
)
_WORD = re.compile(rf"(?<![a-z0-9])(?:(?P<higher>{_HIGHER})|{_LOWER})\d*(?![a-z0-9])")
# At these values a metric cannot be told from its negative or its complement, and many metrics meet.
_COMMON_VALUES = (0.0, 0.5, 1.0)
_MOST_PAIRED = 12


@dataclass(frozen=True)
class Goal:
    """What a score is, as far as its direction goes."""

    name: str = "the objective's value"
    higher_is_better: bool | None = None
    conflict: str | None = None
    """Why the user must choose the direction, if the signs disagree."""
    is_sure: bool = True
    """False if this value fits several metrics, so that a later one may show more."""
    is_score: bool = True
    """False for a metric that is only reported to the pruner."""


Measurement = tuple[Goal, float]


def by_name(name: str) -> bool | None:
    """Tell whether higher is better. The last word that is known decides, so `dice_loss` is a loss."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name)
    words = list(_WORD.finditer(spaced.lower()))
    return bool(words[-1]["higher"]) if words else None


def of_metric(name: str, greater_is_better: bool | None = None) -> Goal:
    """`greater_is_better` is what the trainer's arguments say, if this is their `metric_for_best_model`."""
    named = by_name(name)
    if named is None or greater_is_better in (None, named):
        return Goal(name, greater_is_better if named is None else named)
    usual = "higher" if named else "lower"
    conflict = (
        f"By its name {usual} is better for {name}, but greater_is_better is {greater_is_better}. transformers sets "
        "that to True for every name that does not end in 'loss', so correct it too if it is wrong."
    )
    return Goal(name, conflict=conflict)


def of_sum(parts: Sequence[Goal]) -> Goal:
    """Return the goal of Trainer's default objective, which adds up the metrics."""
    name = " + ".join(part.name for part in parts)
    rising = [part.name for part in parts if part.higher_is_better]
    others = [part.name for part in parts if not part.higher_is_better]
    if conflict := next((part.conflict for part in parts if part.conflict), None):
        return Goal(name, conflict=conflict)
    if rising and others:
        conflict = (
            f"The default objective is the sum {name}. Higher is better for {rising[0]}, but not known to be for "
            f"{others[0]}. compute_objective can choose one metric."
        )
        return Goal(name, conflict=conflict)
    kinds = {part.higher_is_better for part in parts}
    return Goal(name, kinds.pop() if len(kinds) == 1 else None)


def of_value(score: object, evaluations: Sequence[Sequence[Measurement]]) -> Goal:
    """Recognise what an objective has returned among the metrics that it could see, one list for each trainer."""
    same = [goal for metrics in evaluations for goal, value in metrics if value is score]
    if same:  # the very object that the trainer gave out, which no coincidence can produce
        return _one_of(same)
    number = float(score)  # type: ignore[arg-type]
    alike = [goal for metrics in evaluations for goal, value in metrics if value == number]
    if not alike:  # only the last evaluations count here, since among very many numbers one would match by chance
        last = [list(dict(metrics).items()) for metrics in evaluations]
        alike = [goal for goal, value in _usual_scores(last) if math.isclose(value, number, rel_tol=1e-6)]
    is_informative = math.isfinite(number) and abs(number) not in _COMMON_VALUES
    if not is_informative and (alike or not math.isfinite(number)):
        return Goal(is_sure=False)
    return _one_of(alike) if alike else Goal()


def _one_of(candidates: Sequence[Goal]) -> Goal:
    known = [goal for goal in candidates if goal.higher_is_better is not None or goal.conflict]
    if len({goal.higher_is_better for goal in known}) > 1:
        return Goal(is_sure=False)
    return (known or candidates)[0]


def _usual_scores(evaluations: Sequence[Sequence[Measurement]]) -> Iterator[Measurement]:
    """Yield what people commonly make of metrics: a rounded one, a negated one, and means of several."""
    for goal, value in [*(metric for metrics in evaluations for metric in metrics), *_combined(evaluations)]:
        if not math.isfinite(value):
            continue
        for shown in (value, 100 * value):
            yield from ((goal, each) for each in (shown, *(round(shown, digits) for digits in range(2, 7))))
        if goal.higher_is_better is not None:
            for prefix, turned in (("-", -value), ("1 - ", 1 - value)):
                yield Goal(prefix + goal.name, not goal.higher_is_better), turned


def _combined(evaluations: Sequence[Sequence[Measurement]]) -> Iterator[Measurement]:
    by_goal: dict[Goal, list[float]] = {}
    for metrics in evaluations:
        for goal, value in metrics:
            by_goal.setdefault(goal, []).append(value)
        rising = [metric for metric in metrics if metric[0].higher_is_better]
        for parts in [*combinations(rising[:_MOST_PAIRED], 2), *([rising] if len(rising) > 2 else [])]:
            yield from _sum_and_mean(of_sum([goal for goal, _ in parts]), (value for _, value in parts))
    for goal, values in by_goal.items():  # as over the folds of a cross-validation
        yield from _sum_and_mean(goal, values)


def _sum_and_mean(goal: Goal, values: Iterable[float]) -> Iterator[Measurement]:
    finite = [value for value in values if math.isfinite(value)]
    if len(finite) > 1:
        yield goal, sum(finite)
        yield replace(goal, name=f"the mean of {goal.name}"), fmean(finite)
