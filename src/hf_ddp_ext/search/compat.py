"""The private parts of Optuna that we use, and the places where a search must reach into other libraries."""

import json
import pickle
import re
import sqlite3
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.log import say_once
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.study import choices

if TYPE_CHECKING:  # SQLAlchemy takes 12 MiB on each rank, so it is loaded only for a database
    from sqlalchemy import Engine

AnyTrial = optuna.Trial | FrozenTrial


def stores_json(study: optuna.Study) -> bool:
    return not isinstance(study._storage, optuna.storages.InMemoryStorage)


def is_in_memory(study: optuna.Study) -> bool:
    return not stores_json(study) or _sqlite_in_memory(study) is not None


def _sqlite_in_memory(study: optuna.Study) -> "Engine | None":
    engine: Engine | None = getattr(getattr(study._storage, "_backend", study._storage), "engine", None)
    is_sqlite = engine is not None and engine.url.drivername.startswith("sqlite")
    return engine if engine and is_sqlite and engine.url.database in (None, "", ":memory:") else None


def set_attrs(study: optuna.Study, trial: AnyTrial, user: Mapping[str, object], system: Mapping[str, Any]) -> None:
    for key, value in user.items():
        study._storage.set_trial_user_attr(trial._trial_id, key, value)
    for key, value in system.items():
        study._storage.set_trial_system_attr(trial._trial_id, key, value)


def correct_report(trial: optuna.Trial, value: float, step: int) -> None:
    """Replace a reported value, which `Trial.report` would not."""
    trial.study._storage.set_trial_intermediate_value(trial._trial_id, step, value)
    trial._cached_frozen_trial.intermediate_values[step] = value


def frozen(study: optuna.Study, trial: AnyTrial) -> FrozenTrial:
    return study._storage.get_trial(trial._trial_id)


def reopen(study: optuna.Study, trial: FrozenTrial) -> optuna.Trial:
    """Return the live trial for one that is running."""
    return optuna.Trial(study, trial._trial_id)


def mark_failed(study: optuna.Study, trial: FrozenTrial) -> None:
    """Without telling the sampler, which would take a grid for finished."""
    study._storage.set_trial_state_values(trial._trial_id, TrialState.FAIL)


def fail_stale_trials(study: optuna.Study) -> None:
    """Do what `study.optimize` does before each trial for other workers that use a database's heartbeat."""
    if optuna.storages._heartbeat.is_heartbeat_enabled(study._storage):
        optuna.storages.fail_stale_trials(study)


def study_attrs(study: optuna.Study) -> dict[str, Any]:
    return study._storage.get_study_system_attrs(study._study_id)


def set_study_attr(study: optuna.Study, key: str, value: Any) -> None:
    study._storage.set_study_system_attr(study._study_id, key, value)


def set_direction(study: optuna.Study, direction: str) -> bool:
    """Change a study's one direction in place, which Optuna has no call for. Return False for other storages.

    Creating the study anew would give it and its running trials other ids, which samplers refuse.
    """
    storage: Any = study._storage
    backend = getattr(storage, "_backend", storage)
    directions = [StudyDirection[direction.upper()]]
    if isinstance(storage, optuna.storages.InMemoryStorage):
        storage._studies[study._study_id].directions = directions
    elif isinstance(backend, optuna.storages.RDBStorage):
        from optuna.storages._rdb.models import StudyDirectionModel
        from sqlalchemy import update

        change = update(StudyDirectionModel).filter_by(study_id=study._study_id).values(direction=directions[0])
        with backend.engine.begin() as connection:
            connection.execute(change)
        if cached := getattr(storage, "_studies", {}).get(study._study_id):
            cached.directions = directions
    elif isinstance(backend, optuna.storages.journal.JournalFileBackend):
        with optuna.storages.journal._file.get_lock_file(backend._lock):
            _set_direction_in_journal(Path(backend._file_path), study.study_name, directions[0])
        storage._replay_result.get_study(study._study_id)._directions = directions
    else:
        return False
    study._directions = directions
    # If Optuna renamed one of these attributes, setting it would raise nothing.
    return bool(study.directions == storage.get_study_directions(study._study_id) == directions)


def _set_direction_in_journal(path: Path, name: str, direction: StudyDirection) -> None:
    """The direction is one digit, so the change is whole or absent, and needs no room on the disk.

    Optuna logs each attempt to create a study, and heeds the first since the last deletion, so all are changed.
    """
    before_digit = f'"study_name":{json.dumps(name)},"directions":['.encode()
    with path.open("r+b") as file:
        for found in re.finditer(re.escape(before_digit), file.read()):
            file.seek(found.end())
            file.write(str(direction.value).encode())


def left_in_grid(study: optuna.Study) -> int | None:
    """Count a grid's new points and the queued trials. Optuna would give a running or finished point out again."""
    sampler = study.sampler
    if not isinstance(sampler, optuna.samplers.GridSampler):
        return None
    trials = study.get_trials(deepcopy=False)
    attrs = [trial.system_attrs for trial in trials if "grid_id" in trial.system_attrs]
    taken = {each["grid_id"] for each in attrs if sampler._same_search_space(each["search_space"])}
    return max(0, len(sampler._all_grids) - len(taken)) + sum(trial.state == TrialState.WAITING for trial in trials)


def has_drawn_all(study: optuna.Study) -> bool:
    """Tell whether a brute-force search has no new point left. Optuna would give a paused one out again."""
    sampler = study.sampler
    if not isinstance(sampler, optuna.samplers.BruteForceSampler) or study.get_trials(False, [TrialState.WAITING]):
        return False
    tree = optuna.samplers._brute_force._TreeNode()
    sampler._populate_tree(tree, [trial for trial in study.get_trials(deepcopy=False) if trial.params], {})
    return tree.count_unexpanded(exclude_running=True) == 0


def learns_only_from_complete_trials(sampler: optuna.samplers.BaseSampler | None) -> str | None:
    """Return the name of Optuna's sampler that does so, if this is one or wraps one."""
    inner = getattr(sampler, "_base_sampler", sampler)
    blind = {"GPSampler", "CmaEsSampler", "NSGAIISampler", "NSGAIIISampler", "BoTorchSampler"}
    names = blind.intersection(cls.__name__ for cls in type(inner).__mro__)
    return None if getattr(inner, "_consider_pruned_trials", False) else min(names, default=None)


def make_room_to_compile() -> None:
    """torch compiles at most 8 variants of a function, and then runs it eagerly. Each trial's model may add some.

    Equal models share theirs, so the variants are dropped only when more than half of the room is taken.
    """
    if frames := sys.modules.get("torch._dynamo.convert_frame"):
        dynamo = sys.modules["torch._dynamo"]
        codes = filter(None, (reference() for reference in frames.input_codes.seen))
        variants = (len(dynamo.eval_frame._debug_get_cache_entry_list(code)) for code in codes)
        if max(variants, default=0) > dynamo.config.cache_size_limit // 2:
            dynamo.reset()


def grid_names(trials: Sequence[FrozenTrial]) -> list[str]:
    """Return the names in the grid that the latest sampled trial came from, or none if it came from no grid."""
    sampled = [trial for trial in trials if trial.params and "fixed_params" not in trial.system_attrs]
    return list(sampled[-1].system_attrs.get("search_space", ())) if sampled else []


def enqueue(study: optuna.Study, values: Mapping[str, object], beside_a_grid: bool) -> None:
    """As `study.enqueue_trial`. With one point left, Optuna 4's grid fails on a trial that has no grid id."""
    attrs = {"fixed_params": values} | ({"grid_id": -1, "search_space": {}} if beside_a_grid else {})
    study.add_trial(optuna.trial.create_trial(state=TrialState.WAITING, system_attrs=attrs))


def contains(distribution: BaseDistribution, number: float) -> bool:
    return distribution._contains(number)


@dataclass
class StudyCopy:
    """A study as it is sent to the other ranks."""

    name: str
    directions: list[StudyDirection]
    trials: list[FrozenTrial]
    user_attrs: dict[str, object]
    best: int | None
    """The best trial's number. Each storage breaks a tie in its own way, and all ranks must name the same trial."""

    @classmethod
    def of(cls, study: optuna.Study, will_be_sent: bool = False) -> "StudyCopy":
        attrs = dict(study.user_attrs)
        if will_be_sent:
            attrs = {name: value for name, value in attrs.items() if _can_be_sent(name, value)}
        best = None
        with suppress(ValueError, RuntimeError):  # no trial is complete, or there are several objectives
            best = study.best_trial.number
        return cls(study.study_name, study.directions, study.get_trials(deepcopy=False), attrs, best)

    def open(self) -> optuna.Study:
        storage = optuna.storages.InMemoryStorage()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # or every rank announces a new study
        study_id = storage.create_new_study(self.directions, self.name)
        optuna.logging.set_verbosity(verbosity)
        best_id = None
        for trial in self.trials:
            trial_id = storage.create_new_trial(study_id, trial)
            if trial.number == self.best:
                best_id = trial_id
        if best_id is not None:
            storage._studies[study_id].best_trial_id = best_id
        for key, value in self.user_attrs.items():
            storage.set_study_user_attr(study_id, key, value)
        return optuna.load_study(study_name=self.name, storage=storage)


def _can_be_sent(name: str, value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        say_once(f"The study's attribute {name!r} cannot be pickled, so only rank 0 has it.")
        return False
    return True


def prepare(study: optuna.Study) -> None:
    """Make a study fit to be used from the coordinator's thread, and its grid fit to be compared with stored ones."""
    if (engine := _sqlite_in_memory(study)) is not None:
        _share_one_connection(engine)
    if isinstance(study.sampler, optuna.samplers.GridSampler) and stores_json(study):
        for values in study.sampler._search_space.values():
            values[:] = map(choices.for_storage, values)  # type: ignore[arg-type]


def _share_one_connection(engine: "Engine") -> None:
    """SQLAlchemy gives each thread a connection of its own, and with it an empty database."""
    from sqlalchemy import StaticPool

    if not isinstance(engine.pool, StaticPool):
        shared = sqlite3.connect(":memory:", check_same_thread=False)
        engine.raw_connection().driver_connection.backup(shared)  # type: ignore[union-attr]
        engine.pool = StaticPool(lambda: shared)  # type: ignore[arg-type]


def file_of(study: optuna.Study) -> Path | None:
    """Return the file that holds the study, if it is a journal or an SQLite database."""
    backend = getattr(study._storage, "_backend", study._storage)
    url = getattr(getattr(backend, "engine", None), "url", None)
    name = (
        url.database
        if url is not None and url.drivername.startswith("sqlite")
        else getattr(backend, "_file_path", None)
    )
    return Path(name) if name and not is_in_memory(study) else None


def plain_journal(holder: object) -> tuple[optuna.storages.JournalStorage, Path, Any] | None:
    """Return the storage, its file and its lock, if this is one of Optuna's own journal files or a study in one."""
    storage = holder._storage if isinstance(holder, optuna.Study) else holder
    if not isinstance(storage, optuna.storages.JournalStorage):
        return None
    backend = storage._backend
    if isinstance(backend, JournalFileBackend) and type(backend).__module__.startswith("optuna."):
        return storage, Path(backend._file_path), backend._lock
    return None


def replace_backend(storage: optuna.storages.JournalStorage, backend: JournalFileBackend, patcher: Patcher) -> None:
    patcher.set(storage, "_backend", backend)


def tell_accelerate(rank: int, size: int) -> None:
    """Update the rank and size that accelerate has cached, if it is in use. Training arguments read them from it."""
    if module := sys.modules.get("accelerate.state"):
        for state in (module.PartialState._shared_state, module.AcceleratorState._shared_state):
            if state:
                state.update(num_processes=size, process_index=rank)


def hide_other_bars(patcher: Patcher) -> None:
    """Turn off the bars that transformers and datasets would draw in each trial, as they load, map and save.

    Transformers' public switch would also hide the Hub's bars, and a long download would then be silent.
    """
    transformers = sys.modules.get("transformers.utils.logging")
    datasets = sys.modules.get("datasets")
    if transformers:
        patcher.set(transformers, "_tqdm_active", False)
    # A project's own module is often called datasets too.
    if datasets and hasattr(datasets, "are_progress_bars_disabled") and not datasets.are_progress_bars_disabled():
        datasets.disable_progress_bars()
        patcher.callback(datasets.enable_progress_bars)


def values_of_plain_trial(frame: FrameType | None) -> dict[str, object]:
    """Return the values of the trial that Optuna's own `study.optimize` is running further up the stack, if any.

    Only Optuna's frame is read. Before Python 3.13, reading a frame keeps a copy of its variables alive.
    """
    while frame is not None and frame.f_code is not optuna.study._optimize._run_trial.__code__:
        frame = frame.f_back
    trial = frame and frame.f_locals.get("trial")
    return trial.params if isinstance(trial, optuna.Trial) else {}


def redirect_stop(study: optuna.Study, stop: Callable[[], None], patcher: Patcher) -> None:
    """The study can still be pickled meanwhile, as Optuna callbacks often do."""
    patcher.apply(study, "stop", partial(_stop_search, stop))
    patcher.apply(study, "__getstate__", _state_without_patches)


def _stop_search(stop: Callable[[], None], original: object) -> None:
    stop()


def _state_without_patches(original: Callable[[], dict[str, object]]) -> dict[str, object]:
    return {key: value for key, value in original().items() if key not in ("stop", "__getstate__")}


def allow_late_stop(patcher: Patcher) -> None:
    """Let code that has stopped a study run again for a finished trial. It may hold any study, so all are patched."""
    patcher.apply(optuna, "Study.stop", _stop_if_searching)


def _stop_if_searching(original: Callable[[optuna.Study], None], study: optuna.Study) -> None:
    with suppress(RuntimeError):  # Optuna raises it outside a search
        original(study)


def become(study: optuna.Study, other: optuna.Study) -> None:
    study._storage = other._storage
    study._study_id = other._study_id
    study.study_name = other.study_name
