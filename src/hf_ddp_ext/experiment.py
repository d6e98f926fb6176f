"""The search and the verdict of `sweep`, `tune`, `compare` and `hf_ddp_ext.tune`, on all ranks of a job."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

import optuna

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.goals import Goal
from hf_ddp_ext.search.metric import Metric
from hf_ddp_ext.search.on_each_rank import Search
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import folders, results
from hf_ddp_ext.search.study.describe import best_trials, shown_path
from hf_ddp_ext.search.study.records import StudyRecord
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, PrunedTogether
from hf_ddp_ext.trials.scoring.score_messages import Score, ScoreRequest, ShapeOf, TrainerFacts
from hf_ddp_ext.tuner.budget import Budget
from hf_ddp_ext.tuner.plan import Assignment, Plan
from hf_ddp_ext.tuner.referee import Referee
from hf_ddp_ext.tuner.reruns import Contest, Reruns, Side
from hf_ddp_ext.tuner.result import Result, SideResult, without_secrets
from hf_ddp_ext.tuner.verdict import Verdict

T = TypeVar("T")
RunTrial = Callable[[ActiveTrial, Assignment, ScoreRequest], Score]
"""Collective within a group: train once. Only the leader's `Score` need have a value."""

_SEED_DISTANCE = 1009
"""Scripts add a rank or a fold to their seed, so fresh seeds lie further apart than that."""


@dataclass
class Conclusion:
    """What an experiment has come to. Without `advised` there is no result, and `problem` says why."""

    contest: Contest | None = None
    verdict: Verdict | None = None
    advised: Side | None = None
    problem: str | None = None

    def as_result(self, study: optuna.Study, metric: Metric, command_of: Callable[[Side], str | None]) -> Result:
        found = Result(metric.name, metric.goal, self.verdict, remarks=[self.problem] if self.problem else [])
        if contest := self.contest:
            sides = [contest.reference, contest.candidate] if self.verdict else [contest.candidate]
            names = {name: None for side in sides for name in side.values} or contest.candidate.own_values
            found.sides = {side.name: SideResult.of(study, side, names, command_of(side)) for side in sides}
        if self.advised:
            found.values = without_secrets(self.advised.values)
            found.command = command_of(self.advised)
        if final := results.final_run_of(study):
            found.model = str(shown_path(Path(final.model))) if final.model and final.is_intact() else None
            found.final_score = None if final.score is None else float(final.score)
        return found


def settle_metric(metric: Metric, facts: TrainerFacts, subject: str, option: Callable[[str], str]) -> list[str]:
    """Give the metric its defaults, and return what to tell the user. Raise SetupError if it cannot be had.

    `option` spells the name of an option as the user would write it.
    """
    metric.name = metric.name or facts.default_metric
    has_direction = metric.settle_goal(facts.declared, f"Set {option('goal')} to maximize or minimize.")
    lines = [] if has_direction else [f"If higher is better for {metric.name}, set {option('goal')} to maximize."]
    if not metric.may_be_of_validation:
        return lines
    is_loss = metric.canonical_name == "eval_loss"
    if is_loss and facts.validation_sets:
        names = ", ".join(f"eval_{name}_loss" for name in facts.validation_sets)
        raise SetupError(f"{subject} has several validation sets. Set {option('metric')} to one of {names}.")
    if is_loss and facts.gives_no_loss:
        raise SetupError(
            f"The evaluation of {subject} gives no loss, because Trainer finds no labels in its batches. Set "
            f"label_names in its training arguments, or set {option('metric')} to another metric."
        )
    if facts.trains_on_validation and facts.why_no_holdout:
        raise SetupError(
            f"{subject} trains on its own validation rows, and {facts.why_no_holdout}. Give its Trainer an "
            f"eval_dataset of other rows, or set {option('metric')} to train/loss."
        )
    if (facts.validation_sets is None or facts.trains_on_validation) and not facts.why_no_holdout:
        lack = "trains on its validation rows" if facts.trains_on_validation else "gives its Trainer no eval_dataset"
        lines.append(f"{subject} {lack}. Unless it evaluates other data, a tenth of its rows are held out in trials.")
    return lines


def on_rank_0(job: Job, action: Callable[..., T], *args: object) -> T:
    """Collective: return what `action` returns on rank 0. If it raises there, all ranks do."""
    own = action(*args) if job.rank == 0 else None
    return job.group.broadcast_object("the study", own)  # type: ignore[return-value]


class Experiment:
    """Runs the trials of a plan, and then the verdict. Its methods are collective, and only rank 0 has the study.

    `requests` has the usual `ScoreRequest` of each script, and `options` those that the search and the verdict share.
    """

    def __init__(
        self, job: Job, plan: Plan, budget: Budget, requests: Sequence[ScoreRequest], options: Options, run: RunTrial
    ) -> None:
        self._job = job
        self._plan = plan
        self._budget = budget
        self._requests = requests
        self._metric = requests[0].metric
        self._options = replace(options, direction=self._metric.goal)
        self._run = run
        self.removes_checkpoints = False
        """Each run's checkpoints go as soon as it has ended."""

    def search(self, study: optuna.Study | None, options: Options, context: SearchContext) -> optuna.Study:
        """Run the trials as the plan has arranged them. Every rank returns the study, or a copy of it."""
        options.study = study
        self._serve(study, context)
        search = Search(self._job, options)
        found = search.run(lambda active: self._score(active, self._plan.assign(active.trial)), context)
        search.raise_if_unfinished()
        return found

    def options(self) -> Options:
        return replace(self._options)

    def _serve(self, study: optuna.Study | None, context: SearchContext) -> None:
        """Let the referee answer the requests about scores, and the caller's own function any others."""
        if study is None:
            return
        referee = Referee(study)
        others = context.serve

        def serve(asking: optuna.Study, request: object) -> object:
            return (
                others(asking, request) if others and not referee.answers(request) else referee.serve(asking, request)
            )

        context.serve = serve

    def _score(self, active: ActiveTrial, assignment: Assignment) -> float:
        active.tell_goal(Goal(self._metric.name))
        request = replace(self._requests[assignment.script], wants_rows=bool(self._budget.most_seeds))
        request = replace(request, **assignment.request)
        key = shape_key(assignment)
        request.shape = active.ask_once("the script's shape", lambda: active.trial.client.call(ShapeOf(key)))
        try:
            while (score := self._run(active, assignment, request)).must_repeat:
                request.shape = score.shape
        except PrunedTogether:
            self._clean_up(active)
            raise
        self._clean_up(active)
        active.metrics = score.metrics
        if active.is_leader:
            active.trial.client.call(ShapeOf(key, score.shape))
        has_diverged = score.value is not None and not math.isfinite(score.value)
        if request.watches_weights and active.job.group.any("the score", [has_diverged])[0]:
            raise PrunedTogether
        return math.nan if score.value is None else score.value

    def _clean_up(self, active: ActiveTrial) -> None:
        if self.removes_checkpoints and not active.has_paused:
            own = [folders.Folder(name, active.order.token, root) for root, name in active.claimed.items()]
            folders.remove_checkpoints(None, own)

    def conclude(self, study: optuna.Study | None, context: SearchContext) -> Conclusion:
        """Give the verdict, if one is wanted, and choose the values to advise."""
        contest = on_rank_0(self._job, self._plan.conclude, study)
        if isinstance(contest, str):
            return Conclusion(problem=contest)
        if not self._budget.most_seeds:
            return Conclusion(contest, advised=contest.candidate)
        verdict = contest.settled or self._rerun(study, contest, context)
        if isinstance(verdict, str):
            return Conclusion(contest, problem=f"{verdict}, so there is no verdict.")
        if study is not None:
            best = [trial.number for trial in best_trials(study)]
            number = contest.candidate.trial.number if contest.candidate.trial else None
            StudyRecord.update(study, verdict={"trial": number, "best": best, **asdict(verdict)})
        return Conclusion(contest, verdict, contest.candidate if verdict.outcome == "better" else contest.reference)

    def _rerun(self, study: optuna.Study | None, contest: Contest, context: SearchContext) -> Verdict | str:
        options = replace(self._options, pruner=optuna.pruners.NopPruner(), show_progress_bar=False)
        context = SearchContext(is_silent=True, serve=context.serve)
        reruns = study and Reruns(study, contest, self._metric, self._budget)
        if reruns:
            options.callbacks = [reruns.note]
            context.plan = reruns.plan
        self.removes_checkpoints = True

        def objective(active: ActiveTrial) -> float:
            side = (contest.reference, contest.candidate)[active.trial.suggest_int("side", 0, 1)]
            seed = active.trial.suggest_int("seed", 0, 999)
            request = {"fresh_seed": seed * _SEED_DISTANCE, "watches_weights": True, "stops_early": False}
            return self._score(active, Assignment(side.values, side.script, request, f"run-{side.name}-seed-{seed}"))

        search = Search(self._job, options)
        search.run(objective, context)
        search.raise_if_unfinished()
        return on_rank_0(self._job, lambda: reruns and (reruns.judge()[0] or reruns.failure or "The runs were stopped"))  # type: ignore[return-value]


def shape_key(assignment: Assignment) -> str:
    """Return a key for the runs that take one path through the script. Another switch may open another part of it."""
    switches = {name: value for name, value in assignment.values.items() if isinstance(value, bool | str | None)}
    return f"{assignment.script} {zlib.crc32(ascii(sorted(switches.items())).encode()):08x}"
