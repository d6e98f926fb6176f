"""One trial, as each rank of its group runs it."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import optuna

from hf_ddp_ext.errors import Preempted
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.job import Agreed, Job
from hf_ddp_ext.search.coordinator.changes import TrialDigests
from hf_ddp_ext.search.goals import Goal, Measurement
from hf_ddp_ext.search.messages import Order
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.worker import logger_runs
from hf_ddp_ext.search.worker.logger_runs import LoggerRuns
from hf_ddp_ext.search.worker.shared_trial import SharedTrial

T = TypeVar("T")
_PROGRESS_EVERY_S = 1.0
_current: "ActiveTrial | None" = None


class PrunedTogether(optuna.TrialPruned, Agreed):
    """The pruner's decision, raised on all ranks at the same step, so that nobody has to be freed."""


class Paused(PrunedTogether):
    """The scheduler has set the trial aside. If it is promoted, its objective is called again."""


def current() -> "ActiveTrial | None":
    return _current


def _current_runs() -> LoggerRuns | None:
    return _current.runs if _current else None


class ActiveTrial:
    """What an objective works with: the trial, its folders, and what must be undone when it ends."""

    def __init__(self, trial: SharedTrial, order: Order, stands_in_for: int, stale: folders.StaleStates) -> None:
        self.trial = trial
        self.order = order
        self.stale = stale
        self.is_leader = trial.is_leader
        self.cleanup = ExitStack()
        """It closes when the trial has ended and its ranks are in step again, however it ended."""
        self.stands_in_for = stands_in_for
        """How many ranks of the whole job each of the trial's ranks stands in for."""
        self.trainers: object = None
        """What `trials/` keeps about the trainers of this trial."""
        self.hear_inputs: Callable[[TrialDigests], None] | None = None
        """If it is set, all ranks call it with what the next trainer works on."""
        self.metrics: Mapping[str, object] | None = None
        self.evaluations: Callable[[], Sequence[Sequence[Measurement]]] = list
        """Returns the metrics that the objective could see, among which its result is looked for."""
        self._knows_score = False
        self._knows_watched = False
        self.best_checkpoint: tuple[str, str, int] | None = None
        self.progress: tuple[int, int] | None = None
        """The step that its trainer has reached, and the last one."""
        self._progress_is_due_at = 0.0
        self.began = time.monotonic()
        self.has_paused = False
        self.was_pruned = False
        """Both stay so even if the objective catches the exception."""
        self.may_widen = True
        """The scheduler may let it go on with several groups of ranks."""
        self.folders_for: dict[str, str] = {}
        """The trial's own folder for each `output_dir` of the user's in which a trainer saves."""
        self.claimed: dict[str, str] = {}
        """The name of its folder in each `output_dir`, by the absolute path of that."""
        self.runs = LoggerRuns(trial, order, self.cleanup)
        self._replayed: set[int] = set()

    @property
    def job(self) -> Job:
        """A sweep's trial starts its process group only when its script builds training arguments."""
        return jobs.current()

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Make it the trial that `current` returns, and clean up after it."""
        global _current
        _current = self
        logger_runs.watch_libraries(_current_runs)
        try:
            with self.cleanup:
                yield
        finally:
            _current = None

    def note_step(self, step: int, last: int) -> None:
        """Tell the coordinator how far the trainer is, now and then. It is not collective."""
        self.progress = (step, last)
        if self.is_leader and time.monotonic() > self._progress_is_due_at:
            self._progress_is_due_at = time.monotonic() + _PROGRESS_EVERY_S
            with suppress(Preempted):
                self.trial.note_step(step, last)

    @property
    def wants_goal(self) -> bool:
        return self.is_leader and not self._knows_score

    def tell_goal(self, goal: Goal) -> None:
        """Tell the coordinator what is scored or reported, before it hears the value. It is not collective."""
        if self.is_leader and not (self._knows_score if goal.is_score else self._knows_watched):
            self.trial.tell(goal)
            self._knows_score |= goal.is_score and goal.is_sure
            self._knows_watched |= not goal.is_score

    def folder(self, output_dir: str, wanted: str, records_root: bool = False) -> str:
        """Collective: return the name of this trial's own folder in `output_dir`."""
        output_dir = os.path.abspath(output_dir)
        if output_dir not in self.claimed:
            name = ""
            root = Path(output_dir)
            if self.is_leader:
                recorded = str(root.resolve()) if records_root else None
                wanted = next(iter(self.claimed.values()), wanted)
                earlier = self.order.folders
                if records_root:  # the names may be those of another output_dir, so only a marker proves anything
                    earlier = [each for each in earlier if folders.is_free_or_own(root / each, self.order.token)]
                    earlier.sort(key=lambda each: not (root / each / folders.MARKER).is_file())
                name = folders.claim(
                    root, wanted, self.order.token, earlier, lambda n: self.trial.claim_folder(n, recorded)
                )
                self.cleanup.callback(folders.release_if_empty, root / name)
            self.claimed[output_dir] = self.job.group.broadcast_object("the trial's folder", name)
        return self.claimed[output_dir]

    def earlier_folders(self, output_dir: str) -> list[str]:
        """Return the folders of this trial's earlier tries, less any that another study has taken since."""
        paths = [Path(output_dir, name) for name in self.order.folders]
        return [str(path) for path in paths if not folders.is_foreign(path, self.order.token)]

    def paused_folder(self, folder: str, rung: int) -> Path:
        """Return where a training that saves in `folder` is paused. Scripts may insist that their own is empty."""
        own = Path(self.folders_for.get(folder, folder)).absolute()
        runs = [Path(root, name).absolute() for root, name in self.claimed.items()]
        run = next((run for run in runs if own.is_relative_to(run)), own)
        return run / folders.paused_name(rung) / own.relative_to(run)

    def report_again(self, up_to_step: int) -> None:
        """Give the pruner the values that an earlier try reported before the checkpoint that this one resumes."""
        for step, value in self.order.reported.items():
            if self.is_leader and int(step) <= up_to_step and int(step) not in self._replayed:
                self._replayed.add(int(step))
                self.trial.report(value, int(step))

    def report_and_prune(self, value: float, step: int) -> None:
        """Collective: report a value, and raise on all ranks if the pruner says so."""
        ask = (
            self.trial.report if self.order.segment else self.trial.report_and_judge
        )  # the scheduler replaces the pruner
        if self.ask_once("the pruner's verdict", lambda: ask(value, step)):
            self.was_pruned = True
            raise PrunedTogether

    def ask_once(self, op: str, ask: Callable[[], T]) -> T:
        """Collective: let the leader put a question to the coordinator, and return the answer on all ranks."""
        answer: list[T] = []
        with suppress(Preempted):
            answer = [ask()] if self.is_leader else []
        if not (answer := self.job.group.broadcast_object(op, answer)):
            raise Preempted
        return answer[0]
