"""Opening a sweep's study, on rank 0."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.child.listings import JOURNAL
from hf_ddp_ext.runner.sweep import changes
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep.setting import Setting
from hf_ddp_ext.runner.sweep_file import sampling
from hf_ddp_ext.search.coordinator.progress import quiet_optuna
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import storage
from hf_ddp_ext.search.study.journal_file import journal
from hf_ddp_ext.search.study.records import StudyRecord

_TAKEN_FROM_EARLIER = 3


@dataclass
class Flags:
    """The flags of `hf-ddp sweep` and `hf-ddp tune` that are not the launcher's."""

    storage: str | None = None
    study_name: str | None = None
    ranks_per_trial: int | None = None
    scheduler: str | None = None
    count: int | None = None
    allow_changes: bool = False
    trial_timeout: float | None = None
    keep_checkpoints: str = "all"
    dry_run: bool = False
    seed: int | None = None
    seeds: int | None = None
    budget: int | None = None


def open_study(
    setting: Setting, flags: Flags, pruner: optuna.pruners.BasePruner, progress: Callable[[], None]
) -> optuna.Study:
    """Raise SetupError if the study cannot be opened, or was made by another command."""
    file = setting.file
    place = flags.storage or os.path.join(setting.study_folder, JOURNAL)
    options = Options(
        direction=file.metric.goal, pruner=pruner, study_name=flags.study_name or file.name, load_if_exists=True
    )
    options.storage = place if "://" in place else Path(place).expanduser().absolute()
    try:
        with quiet_optuna():
            study = storage.open_study(options, progress)
            if changes.with_other_values(study, file) and changes.has_only_false_starts(study):
                logger.info("The file's values have changed and no trial has worked, so the study begins again.")
                holder = place if "://" in place else journal(Path(place))
                optuna.delete_study(study_name=study.study_name, storage=holder)
                study = storage.open_study(options, progress)
        SweepRecord.of(study)
    except (ValueError, OSError, ImportError, SQLAlchemyError) as error:
        raise SetupError(f"The study cannot be opened. {error} (The flags are --storage and --study-name.)") from None
    changes.check(study, setting.script, file, flags.allow_changes, setting.findings.switches)
    trials = study.get_trials(deepcopy=False)
    study.sampler = sampling.sampler_for(file, flags.seed, len(trials))
    if StudyRecord.of(study).no_winner:
        StudyRecord.update(study, no_winner=None)
    where = "its database" if "://" in place else place  # a URL may hold a password
    logger.info(f"{'Going on with' if trials else 'Starting'} the study {study.study_name!r} in {where}.")
    return study


def best_settings_of(earlier: optuna.Study) -> list[dict[str, object]]:
    """Return the values of an earlier study's best few trials."""
    sign = 1 if earlier.directions[0].name == "MINIMIZE" else -1
    trials = sorted(earlier.get_trials(False, [TrialState.COMPLETE]), key=lambda trial: sign * trial.values[0])
    if not trials:
        raise SetupError(f"--start-from: the study {earlier.study_name!r} has no complete trial.")
    return list({str(trial.params): trial.params for trial in trials}.values())[:_TAKEN_FROM_EARLIER]
