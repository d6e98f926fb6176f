"""Choosing which trials' folders may be removed from the disk. The ranks remove them."""

from collections.abc import Callable
from dataclasses import replace

import optuna

from hf_ddp_ext.search.messages import Order
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.study.describe import best_trials
from hf_ddp_ext.search.study.folders import Folder, PausedState
from hf_ddp_ext.search.study.records import TrialRecord


class Disposal:
    """Knows what nothing needs any more, and what each group has already been told to remove."""

    def __init__(self, study: optuna.Study, keeps_all_checkpoints: bool) -> None:
        self._study = study
        self._keeps_all_checkpoints = keeps_all_checkpoints
        self._removed: dict[int, set[Folder | PausedState]] = {}
        self._freed: dict[int, set[Folder]] = {}
        self._final_records: dict[int, TrialRecord] = {}
        """The records of finished trials, which cannot change. Each new trial would otherwise parse them all."""

    def add_to(self, order: Order, group: int, stale: list[PausedState]) -> Order:
        """Return the order with all that this group should remove, and has not yet been told of."""
        removed = self._removed.setdefault(group, set())
        freed = self._freed.setdefault(group, set())
        order = replace(
            order,
            losers=[folder for folder in self.losers() if folder not in removed],
            stale=[state for state in stale if state not in removed],
            beaten=[folder for folder in self.beaten() if folder not in freed],
        )
        removed.update(order.losers, order.stale)
        freed.update(order.beaten)
        return order

    def losers(self) -> list[Folder]:
        """Return the folders of finished trials whose checkpoints nothing needs any more."""
        return [] if self._keeps_all_checkpoints else self._losing_folders(lambda record: True)

    def beaten(self) -> list[Folder]:
        """Return the folders of trials that kept their weights as the best, and are the best no longer."""
        return self._losing_folders(lambda record: record.keeps_model_in is not None)

    def _losing_folders(self, is_wanted: Callable[[TrialRecord], bool]) -> list[Folder]:
        winners = {trial.number for trial in best_trials(self._study)}
        needed: set[str] = set()
        finished: dict[Folder, None] = {}
        for trial in self._study.get_trials(deepcopy=False):
            record = self._final_records.get(trial.number) or TrialRecord.of(trial)
            if is_finished := trial.state.is_finished():
                self._final_records[trial.number] = record
            if trial.number in winners or not is_finished:
                needed.update(record.folders)
            elif is_wanted(record):
                finished |= dict.fromkeys(folders.of_record(record))
        return [folder for folder in finished if folder.name not in needed]
