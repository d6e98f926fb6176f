"""Optuna callbacks that show why a sweep's trial has failed, and stop a sweep that cannot fit on its disk."""

import shutil
from contextlib import suppress
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import logger
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.study.records import TrialRecord

_LINES_OF_A_FAILURE = 10


def show_failure(study: optuna.Study, trial: FrozenTrial) -> None:
    if trial.state == TrialState.FAIL and (output := trial.user_attrs.get("traceback")):
        record = TrialRecord.of(trial)
        if record.given_up is None and record.roots:
            lines = "".join(f"\n  | {line}" for line in output.splitlines()[-_LINES_OF_A_FAILURE:])
            logger.warning(f"The end of its output, which is in {Path(record.roots[0], record.folders[0])}:{lines}")


class DiskCheck:
    """After the first complete trial, says how much room the others will take."""

    def __init__(self, trials: int | None, most_kept: int | None, is_scheduled: bool) -> None:
        """At most `most_kept` of the `trials` have their checkpoints at a time."""
        self._more_trials = None if trials is None else max(0, trials - 1)
        if trials and is_scheduled:  # few of its trials get far enough to save much
            self._more_trials = trials // 8
        self._most_kept = most_kept
        self._is_done = False

    def __call__(self, study: optuna.Study, trial: FrozenTrial) -> None:
        own = folders.of_record(TrialRecord.of(trial))
        if self._is_done or trial.state != TrialState.COMPLETE or not own or not own[0].root:
            return
        self._is_done = True
        folder = Path(own[0].root, own[0].name)
        if not any(folder.rglob("checkpoint-*")):  # there are none, or they are on another host's disk
            return
        checkpoints = _size_of_checkpoints(folder)
        free = shutil.disk_usage(folder).free
        if self._more_trials is None:
            logger.info(f"Each trial's checkpoints take {_shown(checkpoints)} on disk, and {_shown(free)} are free.")
            return
        needed = checkpoints * min(self._more_trials, self._most_kept or self._more_trials)
        news = f"The remaining trials will take about {_shown(needed)} on disk, and {_shown(free)} are free."
        if needed > free:
            raise SearchRefused(
                f"{news} Pass --keep-checkpoints best, let the script save less, or make room. The finished "
                "trials are kept."
            )
        logger.info(news)


def _size_of_checkpoints(folder: Path) -> int:
    size = 0
    for path in folder.rglob("checkpoint-*/**/*"):
        with suppress(OSError):
            size += path.stat().st_size
    return size


def _shown(size: int) -> str:
    return str(tqdm.format_sizeof(size, "B"))
