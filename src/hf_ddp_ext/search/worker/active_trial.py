"""One trial, as each rank of its group runs it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import optuna
import torch

from hf_ddp_ext.errors import Preempted, SearchRefused, StorageError
from hf_ddp_ext.monitor.job import Agreed, Job
from hf_ddp_ext.monitor.report import is_disk_full
from hf_ddp_ext.search import goals
from hf_ddp_ext.search.goals import Goal, Metric
from hf_ddp_ext.search.messages import Order, Outcome
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.worker.shared_trial import SharedTrial

T = TypeVar("T")
_current: "ActiveTrial | None" = None


class PrunedTogether(optuna.TrialPruned, Agreed):
    """The pruner's decision, raised on all ranks at the same step, so that nobody has to be freed."""


class Paused(PrunedTogether):
    """The scheduler has set the trial aside. If it is promoted, its objective is called again."""


def current() -> "ActiveTrial | None":
    return _current


class ActiveTrial:
    """What an objective works with: the trial, its folders, and what must be undone when it ends."""

    def __init__(
        self, job: Job, options: Options, trial: SharedTrial, order: Order, stale: folders.StaleStates
    ) -> None:
        self.job = job
        self.options = options
        self.trial = trial
        self.order = order
        self.stale = stale
        self.is_leader = job.group.rank == 0
        self.cleanup = ExitStack()
        """It closes when the trial has ended and its ranks are in step again, however it ended."""
        self.stands_in_for = job.size // job.group.size
        """How many ranks of the whole job each of the trial's ranks stands in for."""
        self.trainers: object = None
        """What `tuning/` keeps about the trainers of this trial."""
        self.metrics: Mapping[str, object] | None = None
        self.evaluations: Callable[[], Sequence[Sequence[Metric]]] = list
        """Returns the metrics that the objective could see, among which its result is looked for."""
        self._knows_score = self._knows_watched = False
        self.best_checkpoint: tuple[str, str, int] | None = None
        self.error: BaseException | None = None
        """What this rank raised, if that ends the search."""
        self.began = time.monotonic()
        self.has_paused = False
        """It stays so even if the objective catches `Paused`."""
        self._folders: dict[str, str] = {}
        self._replayed: set[int] = set()

    def run(self, objective: Callable[["ActiveTrial"], object]) -> Outcome:
        """Collective within the group, and safe whatever fails where."""
        global _current
        job = self.job
        _current = self
        job.position.step = None
        try:
            with self.cleanup:
                try:
                    with job.trial(self.trial.number, self.order.key, self._verdict):
                        outcome = self._attempt(objective)
                        job.group.barrier("the end of a trial")  # until all are here, any rank may still fail
                except (Exception, KeyboardInterrupt) as error:
                    outcome = self._failed(error)
        finally:
            _current = None
            job.position.trial = None
            job.position.step = None
        job.position.mark("the search, between trials")
        outcome.metrics = self.metrics
        outcome.key = self.order.key
        return outcome

    def _attempt(self, objective: Callable[["ActiveTrial"], object]) -> Outcome:
        try:
            self.job.group.connect("the start of a trial")
            self.job.position.mark("the objective")
            with self.job.objective():
                result = objective(self)
        except PrunedTogether:
            return Outcome("paused" if self.has_paused else "pruned")
        except Preempted:
            return Outcome("preempted")
        if self.has_paused:
            return Outcome("paused")
        values = _as_values(result)
        if self.wants_goal and isinstance(values, list) and values:
            first = result[0] if isinstance(result, list | tuple) else result
            self.tell_goal(goals.of_value(first, self.evaluations()) if len(values) == 1 else Goal())
        return Outcome("complete", values, best_checkpoint=self.best_checkpoint)

    @property
    def wants_goal(self) -> bool:
        return self.is_leader and not self._knows_score

    def tell_goal(self, goal: Goal) -> None:
        """Tell the coordinator what is scored or reported, before it hears the value. It is not collective."""
        if self.is_leader and not (self._knows_score if goal.is_score else self._knows_watched):
            self.trial.tell(goal)
            self._knows_score |= goal.is_score and goal.is_sure
            self._knows_watched |= not goal.is_score

    def _verdict(self, error: BaseException) -> str:
        if isinstance(error, optuna.TrialPruned):
            return "pruned"
        is_caught = isinstance(error, self.options.catch) and not isinstance(error, SearchRefused | StorageError)
        return "caught" if is_caught and not is_disk_full(error) and _device_works() else "raise"

    def _failed(self, error: BaseException) -> Outcome:
        report = self.job.fail(error, self._verdict(error))
        self.job.group.recover()
        if report.verdict == "raise":
            self.error = error
        if report.verdict == "preempted":
            return Outcome("preempted")
        if report.verdict == "pruned":
            return Outcome("paused" if self.has_paused else "pruned")
        return Outcome("failed", report=report)

    def folder(self, output_dir: str, wanted: str, records_root: bool = False) -> str:
        """Collective: return the name of this trial's own folder in `output_dir`."""
        if output_dir not in self._folders:
            name = ""
            root = Path(output_dir)
            if self.is_leader:
                recorded = str(root.resolve()) if records_root else None
                wanted = next(iter(self._folders.values()), wanted)
                earlier = self.order.folders
                if records_root:  # the names may be those of another output_dir, so only a marker proves anything
                    earlier = [each for each in earlier if folders.is_free_or_own(root / each, self.order.token)]
                    earlier.sort(key=lambda each: not (root / each / folders.MARKER).is_file())
                name = folders.claim(
                    root, wanted, self.order.token, earlier, lambda n: self.trial.claim_folder(n, recorded)
                )
                self.cleanup.callback(folders.release_if_empty, root / name)
            self._folders[output_dir] = self.job.group.broadcast_object("the trial's folder", name)
        return self._folders[output_dir]

    def earlier_folders(self, output_dir: str) -> list[str]:
        """Return the folders of this trial's earlier tries, less any that another study has taken since."""
        paths = [Path(output_dir, name) for name in self.order.folders]
        return [str(path) for path in paths if not folders.is_foreign(path, self.order.token)]

    def paused_folder(self, folder: str, rung: int) -> Path:
        """Return where a training that saves in `folder` is paused. Scripts may insist that their own is empty."""
        own = Path(folder).absolute()
        runs = [Path(root, name).absolute() for root, name in self._folders.items()]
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
            raise PrunedTogether

    def ask_once(self, op: str, ask: Callable[[], T]) -> T:
        """Collective: let the leader put a question to the coordinator, and return the answer on all ranks."""
        answer: list[T] = []
        with suppress(Preempted):
            answer = [ask()] if self.is_leader else []
        if not (answer := self.job.group.broadcast_object(op, answer)):
            raise Preempted
        return answer[0]


def _as_values(result: object) -> list[float] | str:
    try:
        return [float(each) for each in (result if isinstance(result, list | tuple) else [result])]  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        return f"{result!r:.200}"


def _device_works() -> bool:
    """After a device-side assert every CUDA call fails, and only a new process can go on."""
    try:
        if torch.cuda.is_initialized():
            torch.ones(1, device="cuda").add_(1)
    except torch.OutOfMemoryError:
        return True
    except RuntimeError:
        return False
    return True
