"""A run's score: the metric of the model that it has trained, on rows that this model has not seen."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal, TypeVar

from optuna.trial import TrialState
from transformers import Trainer

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trainer import calls
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trials import scores
from hf_ddp_ext.trials.scoring import evaluating, holdout, rows, seeds, trainings
from hf_ddp_ext.trials.scoring.evaluating import Evaluated
from hf_ddp_ext.trials.scoring.reporter import Reporter, trial_log, why_missing
from hf_ddp_ext.trials.scoring.score_messages import Measures, Score, ScoreRequest, Validation
from hf_ddp_ext.trials.scoring.trainings import Rows, Training

T = TypeVar("T")


class Scorer:
    """Follows all trainers of one run, outside any subclass's methods, until `patcher` closes.

    `active` is None for the final run, which holds no rows out. `on_news` is called on all ranks, outside any call of a
    trainer, when the score has moved or the run `must_repeat`. Only rank 0 reads rows, and tells the others.
    """

    def __init__(
        self, request: ScoreRequest, active: ActiveTrial | None, patcher: Patcher, on_news: Callable[[], None]
    ) -> None:
        self._request = request
        self._metric = request.metric
        self._active = active
        self._patcher = patcher
        self._on_news = on_news
        self.shape = replace(request.shape)
        self.must_repeat = False
        """The run has shown something, now in `shape`, because of which it must begin again."""
        self.is_complete = False
        self._measures = Measures()
        self._followed: set[type] = set()
        self._trainings: list[Training] = []
        self._in_progress: Training | None = None
        self._reporter: Reporter | None = None
        self._by_step: dict[int, Metrics] = {}
        self._others: Metrics = {}
        """The training's own logs, and evaluations of other data unless they go by the validation data's prefix."""
        self._why_unscored = "It has no evaluation data"
        self._is_evaluating = False
        self._has_announced = False
        self._to_compare: Validation | None = None

    def equip(self, trainer: Trainer) -> None:
        if type(trainer) not in self._followed:
            self._followed.add(type(trainer))
            self._patcher.apply(type(trainer), "evaluate", partial(self.evaluate, "eval_dataset"))
            self._patcher.apply(type(trainer), "predict", partial(self.evaluate, "test_dataset"))

    def _agreed(self, trainer: Trainer, find: Callable[[], T]) -> T:
        """Collective: return what `find` returns on rank 0."""
        with calls.call(trainer, "the score") as job:
            return job.group.broadcast_object("the score", find() if job.group.rank == 0 else None)  # type: ignore[return-value]

    # Training.

    def train(self, trainer: Trainer, train: Callable[[], T]) -> T:
        """Collective: surround one call of `train()`."""
        weights = rows.weights_of(trainer.model)
        earlier = self._training_of(trainer, weights)
        training = Training(weakref.ref(trainer.model), weights, Rows(trainer.train_dataset), earlier)
        with Patcher() as patcher:
            self._choose_validation(trainer, training, patcher)
            if self.must_repeat:
                self._on_news()
            seeds.shift_training(trainer, self._request.fresh_seed, patcher)
            self._add_reporter(trainer, training, patcher)
            self._trainings.append(training)
            self._by_step = {}
            patcher.set(self, "_in_progress", training)
            output = train()
            training.model = weakref.ref(trainer.model)
            training.trained = rows.weights_of(trainer.model)
            self._score_kept_model(trainer, training)
        for logs in trainer.state.log_history:
            self._others |= {
                key: value for key, value in evaluating.numbers(logs).items() if not key.startswith("eval_")
            }
        self.is_complete = self.shape.ends == "training"
        self._on_news()
        return output

    def _training_of(self, trainer: Trainer, weights: str) -> Training | None:
        """Collective: return the last training whose model the trainer has."""

        def find() -> int | None:
            places = [place for place, each in enumerate(self._trainings) if each.is_of(trainer.model, weights)]
            return places[-1] if places and not rows.adapters_are_off(trainer.model) else None

        place = self._agreed(trainer, find) if self._trainings else None
        return None if place is None else self._trainings[place]

    def _choose_validation(self, trainer: Trainer, training: Training, patcher: Patcher) -> None:
        """Take the trainer's own validation data, or that of the last stage, or else hold rows out."""
        if not self._metric.may_be_of_validation:
            return
        own = holdout.validation_of(trainer)
        inherited = training.earlier.validation if training.earlier and not self._measures.held_out else None
        if own is not None or inherited:
            self._adopt(trainer, training, Rows(own) if own is not None else inherited)  # type: ignore[arg-type]
        has_validation = any(each.validation for each in [*self._trainings, training]) and not self._measures.held_out
        if has_validation or training.validation or self.shape.has_own_validation or self._active is None:
            return
        if why := holdout.why_not(trainer):
            self._why_unscored += f", and {why}"
            return
        self._measures.held_out = holdout.hold_out(trainer, patcher)
        training.rows = Rows(trainer.train_dataset)
        training.validation = Rows(trainer.eval_dataset)
        self._announce(trainer, training.validation, may_change=not self.shape.ends)

    def _adopt(self, trainer: Trainer, training: Training, validation: Rows) -> None:
        """Collective: make these rows the training's validation rows, unless its model has seen them."""
        if self._agreed(trainer, lambda: self._is_seen(training, validation)):
            self._why_unscored = "It trains on its own validation rows"
        elif self._measures.held_out and self._active and not self._active.order.segment:
            self.shape.has_own_validation = True
            self.must_repeat = True
        elif not self._measures.held_out:
            training.validation = validation
            self._announce(trainer, validation)

    def _is_seen(self, training: Training, validation: Rows) -> bool:
        if self.shape.trains_once and self.shape.has_unseen_validation and not self._trainings:
            return False  # reading all training rows would delay each trial
        sharing = [each for each in self._trainings if each.validation and each.validation.are(validation)]
        return training.has_seen(validation) or any(map(training.is_refit_of, sharing))

    def _announce(self, trainer: Trainer, validation: Rows, may_change: bool = False) -> None:
        """Collective: let the coordinator compare a trial's first validation set with that of the other trials.

        Rows that `may_change` for data of the script's own are compared only when the run has ended with them.
        """
        active = self._active
        if active is None or self._has_announced:
            return
        self._has_announced = True

        def ask() -> bool:
            is_loss = self._metric.canonical_name.endswith(("loss", "perplexity"))
            has_fresh_seed = bool(self._request.fresh_seed) and not self.shape.split_follows_seed
            digests = replace(validation.digests, trial=active.trial.number, has_fresh_seed=has_fresh_seed)
            digests.tokenizer = rows.tokenizer_of(trainer, validation.hashes) if is_loss else ""
            if may_change and not has_fresh_seed:
                self._to_compare = digests
                return True
            return bool(active.trial.client.call(digests))

        if not self._agreed(trainer, ask):
            self.shape.split_follows_seed = True
            self.must_repeat = True

    def _add_reporter(self, trainer: Trainer, training: Training, patcher: Patcher) -> None:
        if self._active is None:
            return

        def look(wants_rows: bool) -> tuple[Metrics, list[float]]:
            evaluated, by_row = self._evaluate_unseen(trainer, training, wants_rows)
            return evaluated.metrics, by_row

        # Only one curve can be compared with those of other trials.
        may_look = training.validation and not self._trainings and (self.shape.trains_once or not self.shape.ends)
        self._reporter = Reporter(self._active, self._request, self._measures, look if may_look else None)
        trainer.add_callback(self._reporter)
        patcher.callback(trainer.remove_callback, self._reporter)

    def _score_kept_model(self, trainer: Trainer, training: Training) -> None:
        """Score the model that the training ends with. The script may never evaluate it, or may change it."""
        if training.validation is None or self.must_repeat or self.shape.ends == "evaluation":
            return
        step = scores.step_of_kept_model(trainer)
        is_before_resuming = not self._by_step or step < min(self._by_step)
        training.metrics = self._by_step.get(step) or (
            evaluating.numbers(scores.logged_at(trainer, step)) if is_before_resuming else {}
        )
        if not evaluating.name_in(training.metrics, self._metric) or self._request.wants_rows:
            evaluated, training.by_row = self._evaluate_unseen(trainer, training, self._request.wants_rows)
            training.metrics = evaluated.metrics | training.metrics
        if name := evaluating.name_in(training.metrics, self._metric):
            training.own_score = training.metrics[name]

    def _evaluate_unseen(self, trainer: Trainer, training: Training, wants_rows: bool) -> tuple[Evaluated, list[float]]:
        assert training.validation is not None
        data = training.validation.data
        given = None if data is holdout.validation_of(trainer) else data
        with Patcher() as patcher:
            patcher.set(self, "_is_evaluating", True)
            evaluated = evaluating.evaluate(trainer, given, self._request.eval_batch)
            name = evaluating.name_in(evaluated.metrics, self._metric)
            by_row = evaluating.by_row(trainer, given, evaluated, name) if name and wants_rows else []
        if self._active:
            trial_log.info(f"hf-ddp's evaluation at step {trainer.state.global_step}: {evaluated.metrics}")
        return evaluated, by_row

    # The script's own evaluations.

    def evaluate(
        self, keyword: str, original: Callable[..., Any], trainer: Trainer, *args: object, **kwargs: object
    ) -> Any:
        if self._is_evaluating or not self._trainings:  # a subclass calls its base, or Trainer each of several sets
            return original(trainer, *args, **kwargs)
        data = args[0] if args else kwargs.get(keyword)
        given = None if isinstance(data, str) else data
        rows_given = Rows(holdout.validation_of(trainer) if given is None else given)
        weights = "" if self._in_progress else rows.weights_of(trainer.model)
        is_training = self._in_progress is not None and trainer.is_in_train
        training = self._in_progress if is_training else self._training_of(trainer, weights)
        with Patcher() as patcher:
            patcher.set(self, "_is_evaluating", True)
            is_validation = self._is_validation(trainer, training, rows_given, may_adopt=keyword == "eval_dataset")
            if self.must_repeat and not self._in_progress:
                self._on_news()
            if self._reporter:
                patcher.set(self._reporter, "is_on_validation", is_validation)
            with evaluating.watching(trainer) as evaluated:
                output = original(trainer, *args, **kwargs)
                evaluated.add(trainer, getattr(output, "metrics", output) or {})
            if training and is_validation and training is self._in_progress:
                self._by_step.setdefault(trainer.state.global_step, {}).update(evaluated.metrics)
            elif training and is_validation:
                is_plain = weights == training.trained and kwargs.keys() <= {keyword}
                self._note_later(trainer, training, evaluated, given, is_plain)
            elif training:
                self._others |= {key: value for key, value in evaluated.metrics.items() if not key.startswith("eval_")}
        if not self._in_progress and training and evaluating.name_in(evaluated.metrics, self._metric):
            self._on_news()
        return output

    def _is_validation(self, trainer: Trainer, training: Training | None, data: Rows, may_adopt: bool) -> bool:
        """Collective: tell whether these are the validation rows. A model without any takes the first that come."""
        if training is None or data.data is None or not self._metric.may_be_of_validation:
            return False
        validation = training.validation
        if validation and (validation.data is data.data or self._agreed(trainer, lambda: validation.are(data))):
            return True
        if may_adopt and (validation is None or self._measures.held_out):
            self._adopt(trainer, training, data)
        return training.validation is data

    def _note_later(
        self, trainer: Trainer, training: Training, evaluated: Evaluated, data: object, is_plain: bool
    ) -> None:
        training.metrics = training.metrics | evaluated.metrics
        if name := evaluating.name_in(evaluated.metrics, self._metric):
            training.later_scores.append((evaluated.metrics[name], is_plain))
            training.by_row = evaluating.by_row(trainer, data, evaluated, name) if self._request.wants_rows else []
            self.is_complete = self.shape.ends == "evaluation"

    # The score.

    def conclude(self, outside: Mapping[str, float]) -> Score:
        """Return the score, on rank 0. `outside` has what went to W&B or a file, which counts under its very name."""
        if self._active and self._to_compare:
            self._active.trial.client.call(self._to_compare)
        metric = self._metric
        scored = [each for each in self._trainings if each.validation and evaluating.name_in(each.metrics, metric)]
        chosen = trainings.making_the_score(scored) if scored else self._trainings[-1:]
        shared = [name for name in chosen[0].metrics if all(name in each.metrics for each in chosen)]
        metrics = self._others | {name: _mean([each.metrics[name] for each in chosen]) for name in shared}
        name = evaluating.name_in(metrics, metric)
        is_trainers = name is not None and name.startswith("eval_") and metric.canonical_name == name
        is_outside = metric.name in outside and not is_trainers
        if is_outside:
            name = metric.name
            metrics[name] = outside[name]
        self.shape.trains_once = len(self._trainings) == 1
        self.shape.has_unseen_validation = bool(scored) and not self._measures.held_out
        self.shape.ends = self.shape.ends or ("script" if is_outside else self._where_score_ends())
        score = Score(None if name is None else metrics[name], metrics, self.shape)
        first = next((each.validation for each in self._trainings if each.validation), None)
        score.validation = first.digests.exact if first else ""
        if self._active and name is None:
            raise self._no_score(self._active, [*metrics, *outside])
        if self._active and name:
            self._store(self._active, [] if is_outside or not scored else chosen, name, metrics)
        return score

    def _no_score(self, active: ActiveTrial, known: list[str]) -> Exception:
        if self._metric.canonical_name.startswith("eval_") and not any(each.validation for each in self._trainings):
            return SearchRefused(f"The script has no score. {self._why_unscored}. {holdout.REMEDY}")
        # Once a trial has had a score, the name is right, and this trial's values are to blame.
        has_worked = active.trial.study.get_trials(states=[TrialState.COMPLETE])
        return (ValueError if has_worked else SearchRefused)(why_missing(self._metric, "never logged", known))

    def _store(self, active: ActiveTrial, chosen: list[Training], name: str, metrics: Metrics) -> None:
        measures = self._measures
        loss = evaluating.loss_beside(name, metrics)
        measures.loss = loss if loss is not None and math.isfinite(loss) else None
        measures.has_diverged = not math.isfinite(metrics[name])
        measures.row_count = sum(each.validation.count for each in chosen if each.validation)
        if self._request.wants_rows:
            has_all = all(each.by_row for each in chosen)
            measures.rows = [row for each in chosen for row in each.by_row] if has_all else []
        active.trial.note(measures=asdict(measures), weights=self._trainings[-1].trained)

    def _where_score_ends(self) -> Literal["training", "evaluation", "script"]:
        (training, *others) = self._trainings
        later = training.later_scores
        if others or not (later or training.own_score is not None or self._metric.is_from_training):
            return "script"
        own = training.own_score
        if all(is_plain and own is not None and math.isclose(each, own, rel_tol=1e-4) for each, is_plain in later):
            return "training"
        are_alike = len(set(later)) == 1 and later[0][1]
        return "evaluation" if len(later) == 1 or are_alike else "script"


def _mean(values: list[float]) -> float:
    return fmean(values) if all(map(math.isfinite, values)) else sum(values)
