"""Evaluations of our own, and an evaluation's score for each row, which the verdict needs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean

import numpy as np
from transformers import EvalPrediction, Trainer

from hf_ddp_ext.errors import RankFailure
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.metric import Metric
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trials import scores

EVALUATOR = "eval_evaluator"
"""The name of a Sentence Transformers evaluator's primary metric, as that library names a lone number."""
_FEWEST_BATCHES = 8
"""A loss is known for each batch. An evaluation with fewer batches is run again, with smaller ones."""
_MOST_BLOCKS = 256
_SUBSETS = 20

BatchLoss = tuple[int, int, float]


@dataclass
class Evaluated:
    """One evaluation's metrics, and what they were made of."""

    metrics: Metrics = field(default_factory=dict)
    batch_losses: dict[str, list[BatchLoss]] = field(default_factory=dict)
    predictions: list[tuple[EvalPrediction, Mapping[str, object]]] = field(default_factory=list)
    """What `compute_metrics` was given, and what it returned."""

    def note_call(self, original: Callable[..., object], prediction: EvalPrediction, **kwargs: object) -> object:
        found = original(prediction, **kwargs)
        if isinstance(found, Mapping) and not kwargs:
            self.predictions.append((prediction, dict(found)))
        return found

    def add(self, trainer: Trainer, logs: Mapping[str, object]) -> None:
        self.metrics |= numbers(logs)
        primary = getattr(getattr(trainer, "evaluator", None), "primary_metric", None)
        if f"eval_{primary}" in self.metrics:
            self.metrics[EVALUATOR] = self.metrics[f"eval_{primary}"]


@contextmanager
def watching(trainer: Trainer) -> Iterator[Evaluated]:
    """Surround an evaluation. A subclass such as TRL's puts some of its metrics only into the log."""
    evaluated = Evaluated()
    session = TrainerSession.of(trainer)
    session.batch_losses = evaluated.batch_losses
    logged_before = len(trainer.state.log_history)
    with Patcher() as patcher:
        if trainer.compute_metrics is not None:
            patcher.apply(trainer, "compute_metrics", evaluated.note_call)
        yield evaluated
    for logs in trainer.state.log_history[logged_before:]:
        evaluated.add(trainer, logs)


def evaluate(trainer: Trainer, data: object, batch: int | None, only_loss: bool = False) -> Evaluated:
    """Collective: evaluate unseen, on the trainer's own data if `data` is None, and split a batch that does not fit."""
    args = trainer.args
    with Patcher() as patcher:
        if batch is not None and batch != args.per_device_eval_batch_size:
            patcher.set(args, "per_device_eval_batch_size", batch)
            patcher.set(args, "dataloader_persistent_workers", False)  # or Trainer would keep this loader
        if only_loss:
            patcher.set(trainer, "compute_metrics", None)
        patcher.set(args, "auto_find_batch_size", True)
        with watching(trainer) as evaluated:
            evaluated.add(trainer, scores.evaluate_silently(trainer, data=data))
    return evaluated


def numbers(logs: Mapping[str, object]) -> Metrics:
    return {name: float(value) for name, value in logs.items() if isinstance(value, Real) and name != "step"}


def name_in(metrics: Mapping[str, float], metric: Metric) -> str | None:
    return next((name for name in metric.spellings if name in metrics), None)


def loss_beside(name: str, metrics: Mapping[str, float]) -> float | None:
    """Return the loss on the same data set as the metric of this name."""
    losses = [each for each in metrics if each.endswith("_loss") and name.startswith(each.removesuffix("loss"))]
    return metrics[min(losses, key=len)] if losses else None


def by_row(trainer: Trainer, data: object, evaluated: Evaluated, name: str) -> list[float]:
    """Collective: return scores of rows, or of blocks of them, whose mean is the metric. Some metrics have none."""
    score = evaluated.metrics[name]
    prefix = name.removesuffix("_loss")
    if not math.isfinite(score):
        return []
    if batches := evaluated.batch_losses.get(prefix):
        rows = sum(count for count, _, _ in batches)
        smaller = max(1, trainer.args.per_device_eval_batch_size * len(batches) // (2 * _FEWEST_BATCHES))
        if len(batches) < min(rows, _FEWEST_BATCHES) and not hasattr(trainer.args, "num_generations"):
            again = evaluate(trainer, data, smaller, only_loss=True).batch_losses.get(prefix, [])
            # Where the rows of a batch affect each other, smaller batches give another loss.
            batches = again if _have_mean(again, score) else batches
        return _of_losses(batches, score) if _have_mean(batches, score) else []
    for prediction, found in evaluated.predictions:
        for key in [key for key, value in numbers(found).items() if name.endswith(key) and value == score]:
            return _jackknife(trainer, prediction, key, score)
    return []


def _have_mean(batches: Sequence[BatchLoss], score: float) -> bool:
    """Tell whether the batches' losses give the score, as a mean over tokens or over rows."""
    if len(batches) < 2 or not sum(labels for _, labels, _ in batches):
        return False
    means = (
        fmean(loss * each[place] for *each, loss in batches) / fmean(b[place] for b in batches) for place in (0, 1)
    )
    return any(math.isclose(mean, score, rel_tol=0.02) for mean in means)


def _of_losses(batches: Sequence[BatchLoss], score: float) -> list[float]:
    """Return a score for each block of batches, which moves the mean in proportion to its labels."""
    table = np.array([(labels, labels * loss) for _, labels, loss in batches])
    weights, sums = np.array([block.sum(0) for block in np.array_split(table, min(len(table), _MOST_BLOCKS))]).T
    return _rounded(score + (sums - weights * sums.sum() / weights.sum()) / weights.mean())


def _jackknife(trainer: Trainer, prediction: EvalPrediction, key: str, score: float) -> list[float]:
    """Call `compute_metrics` on subsets that each leave out one block, and return the pseudo-values."""
    try:
        rows = _length(prediction.label_ids)
        blocks = rows if rows <= 2 * _SUBSETS else _SUBSETS
        parts = (prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses)
        subsets = (_take(parts, np.flatnonzero(np.arange(rows) % blocks != block), rows) for block in range(blocks))
        with RandomState.preserved(trainer.args.device):
            left_out = np.array([float(trainer.compute_metrics(EvalPrediction(*each))[key]) for each in subsets])
    except RankFailure:
        raise
    except Exception:  # it takes only the whole data set
        return []
    # A function that pairs the predictions with references of its own gives nonsense for a subset.
    is_sound = np.isfinite(left_out).all() and abs(left_out.mean() - score) <= left_out.std() + 1e-6 * abs(score)
    return _rounded(score + (blocks - 1) * (left_out.mean() - left_out)) if is_sound and blocks > 1 else []


def _length(labels: object) -> int:
    if isinstance(labels, tuple | Mapping):
        return _length(next(iter(labels.values() if isinstance(labels, Mapping) else labels)))
    return len(labels)  # type: ignore[arg-type]


def _take(part: object, kept: np.ndarray, rows: int) -> list[object]:
    def take(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(take, value))
        if isinstance(value, Mapping):
            return {key: take(each) for key, each in value.items()}
        with suppress(TypeError):
            if len(value) == rows:  # type: ignore[arg-type]
                return [value[index] for index in kept] if isinstance(value, list) else value[kept]  # type: ignore[index]
        return value

    return list(take(part))  # type: ignore[call-overload]


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.7g}") for value in values]
