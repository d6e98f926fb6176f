"""Opening a command's study, on rank 0."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import optuna
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.sweep import continuing, record
from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup
from hf_ddp_ext.runner.sweep.search_flags import SearchFlags
from hf_ddp_ext.search.coordinator.progress import quiet_optuna
from hf_ddp_ext.search.options import Options, directions_of
from hf_ddp_ext.search.study import digests, directory, folders, storage
from hf_ddp_ext.search.study.describe import shown_path
from hf_ddp_ext.search.study.journal_file import journal
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord

_TAKEN_FROM_EARLIER = 3


def open_study(setups: Sequence[ScriptSetup], flags: SearchFlags, progress: Callable[[], None]) -> optuna.Study:
    """Raise SetupError if the study cannot be opened, or was made by another command."""
    setup = setups[0]
    file = setup.file
    place = setup.storage
    options = Options(direction=file.metric.goal, study_name=flags.study_name or file.name, load_if_exists=True)
    options.storage = place if "://" in place else Path(place).absolute()
    try:
        directory.prepare(Path(setup.study_dir), flags.storage, flags.study_name or file.name)
        with quiet_optuna():
            study = storage.open_study(options, progress, checks_direction=False)
            is_unfit = continuing.with_other_values(study, file) or directions_of(study) != [file.metric.goal]
            if is_unfit and continuing.has_only_false_starts(study):
                logger.info("The search has changed and no trial has worked, so the study begins again.")
                holder = place if "://" in place else journal(options.storage)
                optuna.delete_study(study_name=study.study_name, storage=holder)
                study = storage.open_study(options, progress)
        _migrate(study, setup)
    except (ValueError, OSError, ImportError, SQLAlchemyError) as error:
        raise SetupError(f"The study cannot be opened. {error} (The flags are --storage and --study-name.)") from None
    continuing.check(study, setups, flags.allow_changes)
    if StudyRecord.of(study).no_winner:
        StudyRecord.update(study, no_winner=None)
    where = "its database" if "://" in place else shown_path(Path(place))  # a URL may hold a password
    has_begun = bool(study.get_trials(deepcopy=False))
    logger.info(f"{'Going on with' if has_begun else 'Starting'} the study {study.study_name!r} in {where}.")
    return study


def _migrate(study: optuna.Study, setup: ScriptSetup) -> None:
    """Bring a sweep of format 3 or earlier up to date: its digests, and its trials in the script's output folder."""
    stored = record.as_stored(study)
    if stored.get("version", record.FORMAT_VERSION) == record.FORMAT_VERSION:
        return
    if isinstance(stored["setup"], dict):  # format 1 has one digest of all flags, which cannot be compared
        flags = {name: {continuing.FLAG: digest} for name, digest in stored["setup"].items()}
        digests.store(
            study, flags | {path: {continuing.FILE: digest} for path, digest in stored.get("files", {}).items()}
        )
    for trial in study.get_trials(deepcopy=False):
        own = TrialRecord.of(trial)
        if not trial.state.is_finished() or own.replaced:
            roots = [*own.roots, stored.get("root") or setup.findings.output_dir]
            for old in [Path(root, name) for root in roots for name in own.folders]:
                if (old / folders.MARKER).is_file() and not folders.is_foreign(old, own.token):
                    with suppress(shutil.Error):  # the name is taken, so the trial trains its earlier steps again
                        shutil.move(old, setup.study_dir)
    record.SweepRecord(stored["false_starts"], stored.get("outputs", [])).save(study)


def best_settings_of(earlier: optuna.Study) -> list[dict[str, object]]:
    """Return the values of an earlier study's best few trials."""
    sign = 1 if earlier.directions[0].name == "MINIMIZE" else -1
    trials = sorted(earlier.get_trials(False, [TrialState.COMPLETE]), key=lambda trial: sign * trial.values[0])
    if not trials:
        raise SetupError(f"--start-from: the study {earlier.study_name!r} has no complete trial.")
    return list({str(trial.params): trial.params for trial in trials}.values())[:_TAKEN_FROM_EARLIER]
