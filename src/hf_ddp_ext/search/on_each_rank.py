"""A search, as every rank runs it: cut the job into groups, and let each ask the coordinator for trials."""

import gc
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import optuna

from hf_ddp_ext.distributed.compat import nccl_ends_process_on_abort
from hf_ddp_ext.distributed.store import pauses
from hf_ddp_ext.environments import network
from hf_ddp_ext.errors import Preempted, RankFailure
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import compat, rpc
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.coordinator import progress
from hf_ddp_ext.search.coordinator.dispatch import Coordinator
from hf_ddp_ext.search.messages import AskLater, NextTrial, Order, TrialEnd
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import folders, journal_file, recovery, storage
from hf_ddp_ext.search.study.folders import Folder, PausedState
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.search.worker.shared_trial import SharedStudy, SharedTrial
from hf_ddp_ext.search.worker.trial_runner import TrialRunner


def cut(hosts: list[str], size: int) -> list[list[int]]:
    """Return groups of `size` ranks, within one host as far as each host's ranks allow."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    whole = [rank for ranks in by_host.values() for rank in ranks[: len(ranks) - len(ranks) % size]]
    order = whole + sorted(set(range(len(hosts))) - set(whole))
    return sorted(order[start : start + size] for start in range(0, len(order), size))


@dataclass
class _Summary:
    """What rank 0 tells all ranks when the search is over."""

    study: compat.StudyCopy
    failure: Report | None
    preempted: bool
    losers: list[Folder]
    beaten: list[Folder]
    stale: list[PausedState]
    choices: dict[str, list[object]]


class Search:
    """One call of a search. Building it is collective. `output_dir` holds all trials' folders, if it is known."""

    def __init__(self, job: Job, options: Options, output_dir: str | None = None, as_lines: bool | None = None) -> None:
        if job.in_trial:
            raise RuntimeError("A search cannot run inside a trial of another search.")
        self._job = job
        self._options = options
        self._output_dir = output_dir
        self._as_lines = not progress.wants_bar(options.show_progress_bar, as_lines)
        is_stored = options.storage is not None or options.study is not None
        self.may_be_continued = job.group.broadcast_object("the start of the search", is_stored)
        """Whether a later call can go on with the study. Only rank 0 need have been given one."""
        self._name = f"search-{job.group.name}.{job.group.ops}"
        self._keys = job.store.under(self._name)
        self._coordinator: Coordinator | None = None
        self._active: ActiveTrial | None = None
        self._error: BaseException | None = None

    def run(self, objective: Callable[[ActiveTrial], object], context: SearchContext | None = None) -> optuna.Study:
        """Collective. Every rank returns the study: rank 0 the real one, and the others a copy in memory.

        Call `raise_if_unfinished` afterwards.
        """
        job = self._job
        options = self._options
        hosts = job.group.all_gather_object(
            "the start of the search", (network.network_stack(), options.ranks_per_trial)
        )
        if len({size for _, size in hosts}) > 1:
            raise ValueError(f"ranks_per_trial differs between ranks: {[size for _, size in hosts]}.")
        # Orders, requests and answers are pickles, so the store signs them with a secret that it has never held.
        secret = job.group.broadcast_object("the secret of the search", secrets.token_bytes(32))
        self._keys = replace(self._keys, secret=secret)
        groups = cut([host for host, _ in hosts], options.ranks_per_trial or job.size)
        index = next(index for index, members in enumerate(groups) if job.rank in members)
        with Patcher() as patcher:
            client = self._open(patcher, groups, context or SearchContext())
            job.group.barrier("the opening of the study")
            self._lasting_name = job.group.broadcast_object("the study's name", self._name_if_lasting())
            if len(groups) > 1 or self._group_must_be_ours():
                self._regroup(f"{self._name}/{index}", groups[index], range(job.size))
            if len(groups) > 1 and self._lasting_name:
                patcher.enter_context(job.draining_on_deaths(self._spare_own_trials))
            self._work(client, objective, index)
            if len(groups) > 1:
                self._regroup(f"{self._name}-over", list(range(job.size)), range(job.size))
            job.group.connect("the end of the search")
        return self._share_study()

    def _group_must_be_ours(self) -> bool:
        """Collective. The watchdog of an NCCL group that the user has started ends the process when a peer aborts."""
        group = self._job.group
        may_abort = bool(self._options.catch or self._options.trial_timeout)
        is_users = "nccl" in group.backend and group.size > 1 and nccl_ends_process_on_abort()
        return group.any("the start of the search", [may_abort and is_users])[0]

    def _open(self, patcher: Patcher, groups: list[list[int]], context: SearchContext) -> rpc.Client:
        options = self._options
        job = self._job
        job.position.mark("opening the study")
        patcher.enter_context(progress.quiet_optuna())
        compat.hide_other_bars(patcher)
        if job.rank == 0:
            journal_file.protect(options.study or options.storage, patcher, job.progress)
            study = options.study or storage.open_study(options, job.progress)
            compat.prepare(study)
            coordinator = Coordinator(study, options, context, job, groups, self._keys, self._as_lines)
            self._coordinator = coordinator
            patcher.callback(coordinator.close)
            compat.redirect_stop(study, coordinator.stop, patcher)
            coordinator.check_study()
            storage.queue_first(study, context.first)
            if job.size == 1:
                return rpc.Client(self._keys, job, coordinator.handle)
            patcher.callback(rpc.Server(self._keys, coordinator.handle).close)
        client = rpc.Client(self._keys, job, None)
        if job.rank and options.study is not None:
            compat.redirect_stop(options.study, SharedStudy(client).stop, patcher)
        return client

    def _name_if_lasting(self) -> str | None:
        study = self._coordinator and self._coordinator.study
        return study.study_name if study and not compat.is_in_memory(study) else None

    def _regroup(self, family: str, members: list[int], everyone: Sequence[int]) -> None:
        job = self._job
        job.position.mark("the search, waiting for other groups")
        job.group.regroup(family, members, "the other groups of the search", everyone, patient=True)
        compat.tell_accelerate(job.group.rank, job.group.size)

    def _work(self, client: rpc.Client, objective: Callable[[ActiveTrial], object], index: int) -> None:
        job = self._job
        group = self._job.group
        outcome: TrialEnd | None = None
        runner = TrialRunner(job, objective, self._options.catch)
        stale = folders.StaleStates(self._output_dir)
        while True:
            job.wait_if_draining()
            try:
                if group.rank == 0:
                    self._keys.set(f"order/{index}", [self._ask(client, NextTrial(index, group.family, outcome))])
                group.barrier("the next trial")
            except RankFailure:  # the trial was cancelled just as it ended
                group.recover()
                continue
            except Preempted:  # the job is draining
                continue
            order: Order | None = self._keys.peek(f"order/{index}")[0]
            if order is None:
                return
            if group.rank == 0 or os.environ.get("LOCAL_RANK") == "0":
                folders.remove_checkpoints(self._output_dir, order.losers)
                folders.remove_models(self._output_dir, order.beaten)
                stale.add(order.stale)
            own = group.members
            if order.wide:
                self._regroup(order.key, order.wide, order.wide)
            trial = SharedTrial(order.number, client, group.rank == 0)
            self._active = ActiveTrial(trial, order, job.size // group.size, stale)
            outcome = runner.run(self._active)
            if order.wide:
                job.wait_if_draining()
                self._regroup(f"{order.key}-over/{index}", own, order.wide)
            self._error = runner.error
            if self._options.gc_after_trial:
                gc.collect()

    def _ask(self, client: rpc.Client, request: NextTrial) -> Order | None:
        """Under the scheduler, a group may have to wait for the scores of other groups' trials."""
        job = self._job
        answer: Order | AskLater | None = client.call(request)
        while isinstance(answer, AskLater):
            with job.waiting("the other groups of the search", range(job.size), patient=True):
                for _ in pauses(limit=answer.seconds):
                    job.check()
                    if job.is_draining:
                        raise Preempted
                    if job.preempted or self._keys.add("changes", 0) > answer.changes:
                        break
            answer = client.call(request)
        return answer

    def _spare_own_trials(self, culprit: int) -> None:
        """The job is ending because of one rank. Record that other groups' trials must not lose a try for it."""
        job = self._job
        options = self._options
        if self._coordinator:
            self._coordinator.spare_trials_without(culprit)
        elif culprit == 0 and self._active and self._active.is_leader and 0 not in job.group.members:
            # The coordinator is gone, so the storage is opened here, if this rank can reach it.
            with suppress(Exception):
                study = options.study or storage.load_study(options.storage, self._lasting_name)
                recovery.spare(study, self._active.trial.number, self._active.order.token)

    def _share_study(self) -> optuna.Study:
        options = self._options
        coordinator = self._coordinator
        own = coordinator and _Summary(
            study=compat.StudyCopy.of(coordinator.study, self._job.size > 1),
            failure=coordinator.failure,
            preempted=coordinator.preempted,
            losers=coordinator.disposal.losers(),
            beaten=coordinator.disposal.beaten(),
            stale=coordinator.stale(),
            choices=coordinator.traits.choices,
        )
        self.summary: _Summary = self._job.group.broadcast_object("the result of the search", own)  # type: ignore[assignment]
        study = coordinator.study if coordinator else self.summary.study.open()
        if not coordinator and options.study is not None and compat.is_in_memory(options.study):
            compat.become(options.study, study)
            study = options.study
        folders.remove_paused(self._output_dir, self.summary.stale)
        folders.remove_models(self._output_dir, self.summary.beaten)
        if not self.summary.preempted:
            folders.remove_checkpoints(self._output_dir, self.summary.losers)
        return study

    def raise_if_unfinished(self) -> None:
        """Raise on every rank, naming the same first cause, if a failure or SIGTERM ended the search."""
        job = self._job
        report = self.summary.failure
        if report is not None:
            own = (self._coordinator and self._coordinator.error) or self._error
            raise job.leave_with(report, own if report.rank == job.rank else None)
        if self.summary.preempted:
            if job.rank == 0:
                logger.warning("SIGTERM: the search has stopped. Go on with a storage and load_if_exists=True.")
            raise Preempted
