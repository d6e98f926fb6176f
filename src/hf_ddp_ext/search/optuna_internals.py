"""The private parts of Optuna that we use. Its public API cannot edit a trial that another process began."""

from collections.abc import Callable, Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.bridge.hooks import Hooks


def is_in_memory(study: optuna.Study) -> bool:
    return isinstance(study._storage, optuna.storages.InMemoryStorage)


def set_attrs(study: optuna.Study, trial: Any, user: dict[str, Any], system: dict[str, Any]) -> None:
    for key, value in user.items():
        study._storage.set_trial_user_attr(trial._trial_id, key, value)
    for key, value in system.items():
        study._storage.set_trial_system_attr(trial._trial_id, key, value)


def frozen(study: optuna.Study, trial: Any) -> FrozenTrial:
    return study._storage.get_trial(trial._trial_id)


def mark_failed(study: optuna.Study, trial: FrozenTrial) -> None:
    """Without telling the sampler, which would take a grid for finished."""
    study._storage.set_trial_state_values(trial._trial_id, TrialState.FAIL)


def study_attrs(study: optuna.Study) -> dict[str, Any]:
    return study._storage.get_study_system_attrs(study._study_id)


def set_study_attr(study: optuna.Study, key: str, value: Any) -> None:
    study._storage.set_study_system_attr(study._study_id, key, value)


def grid_is_taken(study: optuna.Study) -> bool:
    """Whether each point of a grid has been given out. Optuna would give a running or finished one out again."""
    sampler = study.sampler
    if not isinstance(sampler, optuna.samplers.GridSampler):
        return False
    trials = study.get_trials(deepcopy=False)
    attrs = [trial.system_attrs for trial in trials if "grid_id" in trial.system_attrs]
    taken = {each["grid_id"] for each in attrs if sampler._same_search_space(each["search_space"])}
    return len(taken) >= len(sampler._all_grids) and not any(trial.state == TrialState.WAITING for trial in trials)


def copy_in_memory(
    name: str, directions: Sequence[Any], trials: list[FrozenTrial], attrs: dict[str, Any]
) -> optuna.Study:
    storage = optuna.storages.InMemoryStorage()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # or every rank announces a new study
    study_id = storage.create_new_study(directions, name)
    optuna.logging.set_verbosity(verbosity)
    for trial in trials:
        storage.create_new_trial(study_id, trial)
    for key, value in attrs.items():
        storage.set_study_user_attr(study_id, key, value)
    return optuna.load_study(study_name=name, storage=storage)


def redirect_stop(study: optuna.Study, stop: Callable[[], None], hooks: Hooks) -> None:
    """The study can still be pickled meanwhile, as Optuna callbacks often do."""
    ours = ("stop", "__getstate__")
    hooks.set(study, "stop", stop)
    hooks.around(study, "__getstate__", lambda state: {key: value for key, value in state().items() if key not in ours})


def become(study: optuna.Study, other: optuna.Study) -> None:
    study._storage, study._study_id, study.study_name = other._storage, other._study_id, other.study_name
