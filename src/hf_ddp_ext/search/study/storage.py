"""Opening the study."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna

from hf_ddp_ext.errors import StorageError
from hf_ddp_ext.monitor.report import is_disk_full
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.coordinator import direction
from hf_ddp_ext.search.options import Options, directions_of
from hf_ddp_ext.search.study import choices
from hf_ddp_ext.search.study.journal_file import journal
from hf_ddp_ext.search.study.records import StudyRecord

DEFAULT_STUDY_NAME = "search"


def open_study(
    options: Options, progress: Callable[[], None] = lambda: None, checks_direction: bool = True
) -> optuna.Study:
    name = options.study_name
    storage = options.storage
    if name is None and (_is_path(storage) or (options.load_if_exists and storage is not None)):
        name = DEFAULT_STUDY_NAME  # a random name could never be found again
    study = _create_or_load(options, name, progress)
    wanted = options.wanted_directions
    stored = directions_of(study)
    if options.has_direction and len(wanted) == 1 and stored != wanted and direction.may_turn(study):
        compat.set_direction(study, wanted[0])  # an earlier call has stopped to ask for it
        stored = directions_of(study)
    if checks_direction and stored != wanted and (options.has_direction or len(stored) > 1):
        raise ValueError(
            f"The stored study {study.study_name!r} has the direction {stored}, but this search asks for {wanted}. "
            "Pass the same direction, or another study_name."
        )
    if any(trial.state != optuna.trial.TrialState.WAITING for trial in study.get_trials(deepcopy=False)):
        study.sampler.reseed_rng()  # a seeded sampler would draw the earlier job's values again
    return study


def _create_or_load(options: Options, name: str | None, progress: Callable[[], None]) -> optuna.Study:
    storage = journal(Path(options.storage), progress) if _is_path(options.storage) else options.storage
    parts = {"storage": storage, "sampler": options.sampler, "pruner": options.pruner, "study_name": name}
    try:
        study = optuna.create_study(directions=options.wanted_directions, **parts)  # type: ignore[arg-type]
    except optuna.exceptions.DuplicatedStudyError:
        if options.load_if_exists:
            return optuna.load_study(**parts)  # type: ignore[arg-type]
        raise optuna.exceptions.DuplicatedStudyError(
            f"The storage already has a study called {name!r}. Pass load_if_exists=True to go on with it, or another "
            "study_name or storage to start a new one."
        ) from None
    if not options.has_direction:
        StudyRecord.update(study, direction_is_assumed=True)
    return study


def queue_first(study: optuna.Study, values: Mapping[str, object]) -> None:
    """Queue the values unless other trials are queued, they have been tried, or the sampler follows a grid."""
    is_grid = isinstance(study.sampler, optuna.samplers.GridSampler | optuna.samplers.BruteForceSampler)
    if values and not is_grid and not study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.WAITING]):
        study.enqueue_trial(dict(values), skip_if_exists=True)
        StudyRecord.update(study, baseline={name: choices.for_storage(value) for name, value in values.items()})


def load_study(storage: Any, name: str | None) -> optuna.Study:
    """Open a study that exists. A journal that does not is never created."""
    if _is_path(storage):
        storage = journal(Path(storage).expanduser().resolve(strict=True))
    return optuna.load_study(study_name=name, storage=storage)


def _is_path(storage: object) -> bool:
    return isinstance(storage, os.PathLike) or (isinstance(storage, str) and "://" not in storage)


@contextmanager
def naming_faults(study: optuna.Study) -> Iterator[None]:
    """Surround a use of the study. Optuna would write a vanished journal anew, and fail on it in some other way."""
    path = compat.file_of(study)
    if path is not None and not path.exists():
        raise StorageError(
            f"The study's file {path} has vanished during the search. The trials' checkpoints are still there. Put the "
            "file back, or start a new study, on a disk that is not cleaned meanwhile."
        )
    try:
        yield
    except Exception as error:
        if path is None or isinstance(error, StorageError) or not is_disk_full(error):
            raise
        raise StorageError(
            errno.ENOSPC,
            f"The disk that holds the study's file {path} is full. The finished trials are kept. Make room, and go on "
            "with load_if_exists=True.",
        ) from error
