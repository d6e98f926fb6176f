"""`hyperparameter_search`, as every rank runs it."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import optuna
from transformers import ProgressCallback
from transformers.trainer_utils import BestRun

from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.cluster import network
from hf_ddp_ext.lockstep import entry, session
from hf_ddp_ext.search import best, storage
from hf_ddp_ext.search import optuna_internals as internals
from hf_ddp_ext.search.director import Director, best_trials, why_none_succeeded
from hf_ddp_ext.search.line import Caller
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.shared_trial import SharedStudy, SharedTrial
from hf_ddp_ext.search.trial import Trial, failure_outcome, free_model
from hf_ddp_ext.watch.job import Job
from hf_ddp_ext.watch.report import RankFailure, Report
from hf_ddp_ext.watch.signals import Preempted


def search(trainer: Any, stock: entry.Method, keep: Callable[[optuna.Study], None], *args: Any, **kwargs: Any) -> Any:
    """Collective. Every rank returns the same best run, or raises naming the same first cause."""
    backend = args[4] if len(args) > 4 else kwargs.get("backend")
    if backend not in (None, "optuna"):
        return stock(*args, **kwargs)
    options = Options.parse(*args, **kwargs)
    with entry.call(trainer, "hyperparameter_search()") as job:
        options.check(trainer, job.size)
        return _Search(trainer, job, options).run(keep)


def cut(hosts: list[str], size: int) -> list[list[int]]:
    """Groups of `size` ranks, within one host as far as each host's ranks allow."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    whole = [rank for ranks in by_host.values() for rank in ranks[: len(ranks) - len(ranks) % size]]
    order = whole + sorted(set(range(len(hosts))) - set(whole))
    return sorted(order[start : start + size] for start in range(0, len(order), size))


class _Search:
    def __init__(self, trainer: Any, job: Job, options: Options) -> None:
        self._trainer, self._job, self._options = trainer, job, options
        self._name = f"search-{job.group.name}.{job.group.ops}"
        self._keys = job.store.under(self._name)
        self._director: Director | None = None
        self._error: BaseException | None = None

    def run(self, keep: Callable[[optuna.Study], None]) -> Any:
        trainer, job, options = self._trainer, self._job, self._options
        hosts = job.group.exchange("the start of the search", [network.network_stack(), options.ranks_per_trial])
        if len({size for _, size in hosts}) > 1:
            raise ValueError(f"ranks_per_trial differs between ranks: {[size for _, size in hosts]}.")
        groups = cut([host for host, _ in hosts], options.ranks_per_trial or job.size)
        index = next(index for index, members in enumerate(groups) if job.rank in members)
        caller = Caller(self._keys.under(f"line/{index}"), job)
        with Hooks() as hooks:
            self._open(hooks, len(groups), caller)
            job.group.meet("the opening of the study")
            hooks.enter_context(inside.without_callbacks(trainer, ProgressCallback))
            hooks.set(trainer, "state", copy.deepcopy(trainer.state))  # the last trial's would differ by rank
            free_model(trainer)
            if len(groups) > 1:
                self._regroup(f"{self._name}/{index}", groups[index])
            self._work(caller, index)
            if len(groups) > 1:
                self._regroup(f"{self._name}-over", list(range(job.size)))
        session.reset(trainer)
        return self._finish(keep)

    def _open(self, hooks: Hooks, groups: int, caller: Caller) -> None:
        options, job = self._options, self._job
        job.position.mark("opening the study")
        study = options.study
        if job.rank == 0:
            if study is None:
                study = storage.open_study(options.direction, **options.for_study)
            lines = [self._keys.under(f"line/{index}") for index in range(groups)]
            as_lines = self._trainer.args.disable_tqdm and not options.show_progress_bar
            self._director = Director(study, options, job, lines, as_lines)
            internals.redirect_stop(study, self._director.stop, hooks)
            hooks.callback(self._director.close)
        elif study is not None:
            internals.redirect_stop(study, SharedStudy(caller).stop, hooks)

    def _regroup(self, family: str, members: list[int]) -> None:
        job = self._job
        job.position.mark("the search, waiting for other groups")
        job.group.regroup(family, members, "the other groups of the search", range(job.size), patient=True)
        inside.follow_group(job.group.rank, job.group.size)

    def _work(self, caller: Caller, index: int) -> None:
        trainer, job, group = self._trainer, self._job, self._job.group
        outcome: dict[str, Any] | None = None
        while True:
            try:
                if group.rank == 0:
                    self._keys.set(f"order/{index}", [caller.ask("next", group.name, outcome)])
                group.meet("the next trial")
            except RankFailure as failure:
                # Another group ended the search just as this one's trial did.
                group.recover()
                outcome = failure_outcome(failure.report)
                continue
            (order,) = self._keys.peek(f"order/{index}")
            if order is None:
                return
            if trainer.args.should_save:
                best.remove_checkpoints(trainer.args.output_dir, order["losers"])
            trial = Trial(trainer, job, self._options, SharedTrial(order["number"], caller), order)
            outcome = trial.run()
            self._error = self._error or trial.error

    def _finish(self, keep: Callable[[optuna.Study], None]) -> Any:
        trainer, job, options, director = self._trainer, self._job, self._options, self._director
        summary = job.group.share("the result of the search", director and _summary(director))
        study = director.study if director else internals.copy_in_memory(*summary["study"])
        if not director and options.study is not None and internals.is_in_memory(options.study):
            internals.become(options.study, study)
        keep(study)
        if summary["preempted"] and not summary["failure"]:
            raise Preempted
        best.remove_checkpoints(trainer.args.output_dir, summary["losers"])
        winners = best_trials(study)
        if summary["failure"] or not winners:
            self._raise(summary["failure"], study)
        several = len(study.directions) > 1
        if not (trainer.args.load_best_model_at_end and best.load(trainer, job, options, study, winners[0])):
            best.build_fresh(trainer)
        runs = [BestRun(str(trial.number), trial.values if several else trial.value, trial.params) for trial in winners]
        return runs if several else runs[0]

    def _raise(self, failure: dict[str, Any] | None, study: optuna.Study) -> None:
        with suppress(Exception):  # model_init may be the very thing that failed, and the first cause matters more
            best.build_fresh(self._trainer)
        if failure is None:
            raise ValueError(why_none_succeeded(study))
        report = Report(**failure)
        own = (self._director and self._director.error) or self._error
        raise self._job.leave_with(report, own if report.rank == self._job.rank else None)


def _summary(director: Director) -> dict[str, Any]:
    study = director.study
    return {
        "study": [study.study_name, study.directions, study.get_trials(deepcopy=False), study.user_attrs],
        "failure": director.failure and asdict(director.failure),
        "preempted": director.preempted,
        "losers": director.losers(),
    }
