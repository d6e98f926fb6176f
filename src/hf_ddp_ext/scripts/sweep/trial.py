"""One trial of a sweep: run the script with the trial's values, and take its score from what its trainers log."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import optuna
from accelerate import PartialState
from optuna.trial import TrialState
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_ddp_ext.callback import PruningCallback
from hf_ddp_ext.environments import network
from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import nearest, say_once
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.scripts.run import hooks
from hf_ddp_ext.scripts.run.script import Script
from hf_ddp_ext.scripts.sweep import probe, rerun, sampling
from hf_ddp_ext.scripts.sweep.file import Metric, SweepFile
from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.tuning.trial_callback import TrialTrainers


@dataclass
class Objective:
    """The function that `optimize` calls for each trial."""

    script: Script
    file: SweepFile
    findings: probe.Findings
    output_flag: str | None
    """Without one, each trainer gets its folder inside the `output_dir` that the script gives it."""
    output_dir: str
    stops_early: bool

    def __call__(self, trial: optuna.trial.BaseTrial) -> float:
        active = active_trial.current()
        command = self.file.command
        assert active is not None
        values = sampling.values_of(self.file, lambda name, parameter: sampling.suggest(trial, name, parameter))
        words = [*command.arguments, *command.flags(values)]
        if self.output_flag:
            folders = TrialTrainers.of(active).folders
            folders.reserved = folders.next(self.output_dir)
            words.append(f"{self.output_flag}={folders.reserved}")
        logged = _Logged(self.file.metric, active)

        def equip(trainer: Trainer) -> None:
            trainer.add_callback(logged)
            trainer.add_callback(_Reporter(trial, logged, self.stops_early))

        parsers: list[object] = []
        with Patcher() as patcher:
            hooks.after_trainer.append(equip)
            patcher.callback(hooks.after_trainer.remove, equip)
            patcher.enter_context(probe.watching_parsers(lambda parser, words, parse: parsers.append(parser)))
            _pose_as_a_job(active, patcher)
            try:
                rerun.run(self.script, words)
            except (ValueError, rerun.ScriptError) as error:
                self._refuse_left_over_flags(error)
                raise
        if self.findings.flags and not parsers:
            raise SearchRefused(
                f"{self.script.name} parses its flags only the first time that it runs in a process, so its trials "
                "would all have the same values. Parse them in the script, or in a module beside it."
            )
        return logged.score() if active.is_leader else math.nan

    def _refuse_left_over_flags(self, error: Exception) -> None:
        findings = self.findings
        command = self.file.command
        advice = probe.about_settings_file(self.script, command)
        if advice and command.arguments[0] in findings.left_over and repr(command.arguments[0])[1:-1] in str(error):
            raise SearchRefused(advice) from None
        for flag in (word.partition("=")[0] for word in findings.left_over if word.startswith("--")):
            if flag not in findings.flags and re.search(rf"{re.escape(flag)}(?![\w-])", str(error)):
                raise SearchRefused(probe.no_such_flag(self.script, flag, findings.flags)) from None


def _pose_as_a_job(active: ActiveTrial, patcher: Patcher) -> None:
    """Collective: give the trial's group a first rank, and a first one on each host, since scripts let those save.

    The local rank itself stays as it is, because it also chooses the device.
    """
    group = active.job.group
    if "RANK" in os.environ:
        patcher.callback(os.environ.update, RANK=os.environ["RANK"])
        os.environ["RANK"] = str(group.rank)
    if group.size < active.job.size:
        hosts = group.all_gather_object("the hosts of the trial's ranks", network.network_stack())
        is_first = hosts.index(hosts[group.rank]) == group.rank
        patcher.set(Trainer, "is_local_process_zero", lambda trainer: is_first)
        patcher.set(PartialState, "is_local_main_process", property(lambda state: is_first))


class _Logged(TrainerCallback):
    """The last value of each number that a trial's trainers have logged."""

    def __init__(self, metric: Metric, active: ActiveTrial) -> None:
        self.metric = metric
        self._active = active
        self.values: dict[str, float] = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: object, **kw: object) -> None:
        for logs in state.log_history:  # a trial that is resumed at its last step will not evaluate again
            self.on_log(logs=logs)

    def on_log(self, *unused: object, logs: Mapping[str, object] | None = None, **kwargs: object) -> None:
        self.values |= {name: float(value) for name, value in (logs or {}).items() if isinstance(value, Real)}

    def on_predict(self, *unused: object, metrics: Mapping[str, object] | None = None, **kwargs: object) -> None:
        self.on_log(logs=metrics)

    on_evaluate = on_predict

    @property
    def name(self) -> str | None:
        return next((name for name in self.metric.spellings if name in self.values), None)

    def score(self) -> float:
        self._active.metrics = self.values
        if self.name is not None:
            return self.values[self.name]
        # Once a trial has had a score, the name is right, and this trial's values are to blame.
        has_worked = self._active.trial.study.get_trials(states=[TrialState.COMPLETE])
        raise (ValueError if has_worked else SearchRefused)(self.why_missing("never logged"))

    def why_missing(self, verb: str, unlogged: Sequence[str] = ()) -> str:
        wanted = self.metric.name
        known = dict.fromkeys([*self.values, *unlogged])
        names = [name for name in known if not name.endswith(("_runtime", "_per_second"))]
        found = f"It has logged {', '.join(names)}." if names else "No Trainer has logged anything."
        if self.metric.is_from_training:
            remedy = " Trainer logs the training loss every --logging_steps steps."
        elif not any(name.startswith("eval_") for name in known):
            remedy = " Make it evaluate, for example with --eval_strategy epoch."
        else:
            remedy = ""
        close = nearest(self.metric.canonical_name, known)
        return f"The script {verb} the sweep's metric {wanted!r}.{close}{remedy} {found}"


class _Reporter(PruningCallback):
    """Reports the metric during training. Unless trials are to be stopped early, it may also come only afterwards."""

    def __init__(self, trial: optuna.trial.BaseTrial, logged: _Logged, is_needed: bool) -> None:
        super().__init__(trial, logged.metric.name)
        self._names = logged.metric.spellings
        self._logged = logged
        self._is_needed = is_needed

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        # The training loss is logged on all ranks at once. What a user's callback logs may not be.
        if self._logged.metric.is_from_training and logs and "loss" in logs and "learning_rate" in logs:
            super().on_evaluate(args, state, control, logs)

    def on_evaluate(self, *args: TrainingArguments, **kwargs: Mapping[str, float]) -> None:  # type: ignore[override]
        if not self._logged.metric.is_from_training:
            super().on_evaluate(*args, **kwargs)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._refuse_if_missing()

    def _refuse_if_missing(self) -> None:
        seen = self._seen  # the scheduler's own evaluations reach no callback
        try:
            super()._refuse_if_missing()
        except SearchRefused:
            if self._is_needed:
                why = self._logged.why_missing("has evaluated without", seen)
                raise SearchRefused(f"{why} Stopping trials early needs it in each evaluation.") from None
            if self._logged.name is None and self._active and self._active.job.rank == 0:
                say_once(f"{self._logged.why_missing('has not yet logged')} The sweep will end if it never does.")
