"""The coordinator's side of `SharedTrial`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import optuna

from hf_ddp_ext.log import say_once
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.messages import TrialCall
from hf_ddp_ext.search.study import choices
from hf_ddp_ext.search.study.describe import best_trials
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.search.study.recovery import RENEW_S, TrialRecovery


@dataclass
class ObjectiveTraits:
    """What the trials of one search have shown about its objective."""

    choices: dict[str, list[object]] = field(default_factory=dict)
    """The objects that each categorical name offers."""
    reports_differ: bool = False
    """Ranks report different values, so only the reports of a group's rank 0 count."""


class ServedTrial:
    """Several ranks ask each question. The real trial hears it once, and all get that answer."""

    def __init__(self, trial: optuna.Trial, recovery: TrialRecovery, traits: ObjectiveTraits) -> None:
        self.trial = trial
        self._recovery = recovery
        self._traits = traits
        self._known_choices = traits.choices
        self.has_drawn = False
        """It has come so far that it is unlikely to ask for more values."""
        self.metrics: Mapping[str, object] | None = None
        """Those of its last evaluation, once it has paused or ended."""
        self.users_attrs: dict[str, bool] = {}
        """The attributes that the objective has set, and for each whether the group's rank 0 did."""
        self._step_noted_at = time.monotonic()
        self._chosen: dict[str, tuple[list[object], int]] = {}
        earlier = compat.frozen(trial.study, trial).intermediate_values
        self._reported = {step: (value, True) for step, value in earlier.items()}
        self._verdicts: dict[tuple[int | None, int], bool] = {}

    def answer(self, call: TrialCall) -> object:
        self.has_drawn |= call.name in ("claim_folder", "report")
        part = getattr(self if hasattr(ServedTrial, call.name) else self.trial, call.name)
        return part(*call.args, **call.kwargs) if callable(part) else part

    @property
    def system_attrs(self) -> dict[str, object]:
        return compat.frozen(self.trial.study, self.trial).system_attrs

    def set_system_attr(self, key: str, value: object) -> None:
        compat.set_attrs(self.trial.study, self.trial, {}, {key: value})

    def choose(self, name: str, given: list[object]) -> int:
        """Answer with a position, so that each rank gets its own object."""
        if name not in self._chosen:
            if choices.places(self._known_choices.get(name, []), given) is None:
                self._known_choices[name] = given
            offered: Sequence[object] = self._known_choices[name]
            if compat.stores_json(self.trial.study):
                offered = [choices.for_storage(choice) for choice in offered]
            try:
                value = self.trial.suggest_categorical(name, offered)  # type: ignore[arg-type]
            except ValueError as error:
                if "dynamic value space" not in str(error):
                    raise
                raise ValueError(
                    f"The choices of {name!r} differ from those of earlier trials in this study, which Optuna does "
                    "not allow. Give the new choices a new name, or start a new study. Sort those that come from a set."
                ) from error
            self._chosen[name] = (self._known_choices[name], choices.position(offered, value) or 0)
        first, index = self._chosen[name]
        if places := choices.places(first, given):
            return places[index]
        if len(given) == len(first) and not isinstance(first[index], str | int | float):
            return index  # copies of an object may well compare unequal
        if (place := choices.position(given, first[index])) is None:
            raise ValueError(f"The choices of {name!r} differ within one trial: {first} and {given}. Make them equal.")
        return place

    def report(self, value: float, step: int, is_leader: bool = True) -> None:
        if self._traits.reports_differ and not is_leader:
            return
        if step not in self._reported:
            self.trial.report(value, step)
            self._reported[step] = (value, is_leader)
            return
        known, is_leaders = self._reported[step]
        if is_leader != is_leaders and str(value) != str(known):
            self._traits.reports_differ = True
            say_once(
                "Ranks report different values for one step. Only rank 0's count, so a rank that asks should_prune "
                "before rank 0 has reported makes the trial go on. Report the same value on all ranks, or call report "
                "and should_prune on rank 0 alone."
            )
        if is_leader and not is_leaders:
            compat.correct_report(self.trial, value, step)
            self._reported[step] = (value, True)

    def set_user_attr(self, key: str, value: object, is_leader: bool) -> None:
        if is_leader or not self.users_attrs.get(key):
            self.trial.set_user_attr(key, value)
            self.users_attrs[key] = is_leader

    def should_prune(self, step: int | None, nth: int) -> bool:
        if (step, nth) not in self._verdicts:
            is_reported = step is None or step in self._reported
            self._verdicts[step, nth] = is_reported and self.trial.should_prune()
        return self._verdicts[step, nth]

    def report_and_judge(self, value: float, step: int) -> bool:
        self.report(value, step)
        return self.trial.should_prune()

    def may_win(self, values: list[float], root: str) -> bool:
        """Tell whether no finished trial is better. If so, note that this one keeps its weights under `root`."""
        study = self.trial.study
        signs = [-1 if each == optuna.study.StudyDirection.MAXIMIZE else 1 for each in study.directions]
        for best in best_trials(study):
            leads = [sign * (own - other) for sign, own, other in zip(signs, values, best.values, strict=True)]
            if min(leads) >= 0 and max(leads) > 0:
                return False
        TrialRecord.update(self.trial.study, self.trial, keeps_model_in=root)
        return True

    def note(self, **facts: object) -> None:
        TrialRecord.update(self.trial.study, self.trial, **facts)

    def note_step(self, step: int, last: int) -> None:
        """Write the step no more often than a lease, since each record waits for the disk and lengthens a journal."""
        if time.monotonic() - self._step_noted_at > RENEW_S:
            self._step_noted_at = time.monotonic()
            self.note(progress=[step, last])

    def claim_folder(self, name: str, root: str | None) -> bool:
        """Record a folder as this trial's, unless another trial of the study has it, perhaps on another host."""
        study = self.trial.study
        own = TrialRecord.of(compat.frozen(self.trial.study, self.trial))
        folders = own.folders
        roots = own.roots
        others = (TrialRecord.of(trial) for trial in study.get_trials(deepcopy=False))
        if name not in folders and any(name in other.folders for other in others):
            return False
        TrialRecord.update(
            self.trial.study,
            self.trial,
            folders=list(dict.fromkeys([*folders, name])),
            roots=list(filter(None, {*roots, root})),
        )
        return True

    def step_unit(self, steps_per_epoch: int) -> int:
        """Return the steps in an epoch by which all trials count: those of the first trial that asked."""
        return self._recovery.first_of("steps_per_epoch", steps_per_epoch)
