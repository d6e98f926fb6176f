"""Training the winner and the baseline again on fresh seeds, until `verdict.judge` has enough."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep import verdict
from hf_ddp_ext.runner.sweep.objective import Draw
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep.verdict import Verdict
from hf_ddp_ext.runner.sweep_file.metric import Metric
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord
from hf_ddp_ext.search.worker.shared_trial import SharedTrial

BASELINE = "baseline"
_FIRST_SEED = 1001


def draw(trial: SharedTrial, winner: Mapping[str, Value], own: Mapping[str, Value]) -> Draw:
    """Both sides get the same seeds. The baseline's runs are watched, since they may diverge."""
    is_baseline = trial.suggest_categorical("is_baseline", [False, True])
    seed = _FIRST_SEED + trial.suggest_int("index", 0, 999)
    changes = {"fresh_seed": seed, "keeps_model": "never", "stops_early": False, "looks_early": is_baseline}
    return Draw(own if is_baseline else winner, None, changes, f"run-{BASELINE if is_baseline else 'best'}-seed-{seed}")


class Checks:
    """On rank 0. The runs are trials of a study in memory, and their scores are kept in the sweep's own."""

    def __init__(self, study: optuna.Study, winner: int, metric: Metric, most_seeds: int) -> None:
        self._study = study
        self._sides = {False: str(winner), True: BASELINE}
        self._winner = winner
        self._metric = metric
        self._most_seeds = most_seeds
        self._early: dict[tuple[bool, int], float | None] = {}
        """Scores that have come before that of an earlier seed."""
        self._failure: str | None = None

    def _scores(self, is_baseline: bool) -> list[float]:
        sign = -1 if self._metric.goal == "maximize" else 1
        stored = SweepRecord.of(self._study).checks.get(self._sides[is_baseline], [])
        return [math.inf if score is None else sign * score for score in stored]

    def _judge(self) -> tuple[Verdict | None, int]:
        """Return the verdict of the fewest seeds that give one, or else how many seeds are needed next."""
        winner, baseline = self._scores(False), self._scores(True)
        for seeds in range(verdict.FEWEST_SEEDS, self._most_seeds + 1):
            if min(len(winner), len(baseline)) < seeds:
                return None, seeds
            if found := verdict.judge(winner[:seeds], baseline[:seeds], self._most_seeds, self._metric.name):
                return found, seeds
        return None, 0

    def plan(self, runs: optuna.Study) -> bool:
        found, seeds = self._judge()
        begun = [trial.system_attrs["fixed_params"] for trial in runs.get_trials(deepcopy=False)]
        for index in range(0 if found or self._failure else seeds):
            for is_baseline in (True, False):
                wanted = {"is_baseline": is_baseline, "index": index}
                if index >= len(self._scores(is_baseline)) and wanted not in begun:
                    runs.enqueue_trial(wanted)
                    return True
        return False

    def note(self, runs: optuna.Study, run: FrozenTrial) -> None:
        """An Optuna callback."""
        record = TrialRecord.of(run)
        if record.replaced:
            return
        if run.state == TrialState.FAIL and "traceback" in run.user_attrs:
            self._failure = self._failure or run.user_attrs["failure"]
            return
        is_baseline = run.params["is_baseline"]
        score = run.value if run.value is not None and math.isfinite(run.value) else None
        side = "Your values" if is_baseline else "The best values"
        logger.info(
            f"{side} {'diverged' if score is None else f'scored {score:.4g}'} on fresh seed {run.params['index'] + 1}."
        )
        self._early[is_baseline, run.params["index"]] = score
        checks = SweepRecord.of(self._study).checks
        scores = list(checks.get(self._sides[is_baseline], []))
        while (is_baseline, len(scores)) in self._early:
            scores.append(self._early.pop((is_baseline, len(scores))))
        SweepRecord.update(self._study, checks=checks | {self._sides[is_baseline]: scores})
        for own in folders.of_record(record):
            for saved in Path(own.root or "", own.name).glob("trainer-*"):
                shutil.rmtree(saved, ignore_errors=True)

    def conclude(self) -> None:
        found, _ = self._judge()
        if found:
            store(self._study, self._winner, found)
        else:
            logger.warning(f"There is no verdict, because a run on a fresh seed failed. {self._failure or ''}")


def store(study: optuna.Study, winner: int, found: Verdict) -> None:
    StudyRecord.update(study, verdict={"trial": winner, **asdict(found)})
