"""The three kinds of run in a child: the probe, a trial, and the final run.

Nothing here imports transformers before the script does.
"""

import argparse
import builtins
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from hf_ddp_ext import masking
from hf_ddp_ext.errors import SearchRefused, SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import Patcher, apply_for_good
from hf_ddp_ext.runner import compat
from hf_ddp_ext.runner.child import hub, refusals
from hf_ddp_ext.runner.child.files import RunFiles
from hf_ddp_ext.runner.child.scope import Scope
from hf_ddp_ext.runner.script import flags, hooks, routes
from hf_ddp_ext.runner.script.compat import flags_of
from hf_ddp_ext.runner.script.routes import Routes
from hf_ddp_ext.runner.task import FileUse, FinalRun, Findings, ProbeRun, Result, Surroundings, Task, TrialRun
from hf_ddp_ext.search.rpc import Caller
from hf_ddp_ext.search.study.folders import StaleStates
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.search.worker.shared_trial import SharedTrial
from hf_ddp_ext.trials.scoring import seeds
from hf_ddp_ext.trials.scoring.messages import Score, ScoreRequest

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

    from hf_ddp_ext.runner.child.saving import TrialSaving
    from hf_ddp_ext.trials.scoring.scorer import Scorer

Train = partial[Any]
"""A call of `train()`, whose first argument is the trainer."""

_OWN_FLAGS = ("--nproc-per-node", "--count", "--ranks-per-trial", "--scheduler", "--storage", "--study-name", "--set")
# Libraries read these when they are used, and not when they are imported.
_READ_LATE = ("WANDB_", "TOKENIZERS_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HF_TOKEN")


class Ending(Protocol):
    """The two ways to end a run where the script stands."""

    def finish(self, result: Result) -> NoReturn: ...
    def refuse(self, error: Exception) -> NoReturn: ...


class Run:
    """Runs the script with its values, and hears of its files and its trainings."""

    def __init__(self, task: Task, surroundings: Surroundings, ending: Ending) -> None:
        self._task = task
        self._ending = ending
        self._pid = os.getpid()
        self._began = time.time()
        withheld = task.kind.withheld if isinstance(task.kind, ProbeRun) else ()
        self._routes = Routes(task.script, task.values, withheld, task.output_dir, isinstance(task.kind, ProbeRun))
        self._files = RunFiles(task.script, surroundings.writer, Scope(task), ending.refuse)
        self._patcher = Patcher()
        """It never closes, since the process ends with the run."""
        hooks.before_arguments.append(self._meet_arguments)
        hooks.before_training.append(self._surround_train)
        apply_for_good(argparse.ArgumentParser, "error", _refuse_flags)
        if not isinstance(task.kind, FinalRun):
            self._keep_from_the_world(surroundings)

    @property
    def progress(self) -> tuple[int, int] | None:
        return None

    def _keep_from_the_world(self, surroundings: Surroundings) -> None:
        name = self._task.script.name
        refuse = self._ending.refuse
        hub.block_pushes()
        os.environ.setdefault("WANDB_DIR", self._task.folder)  # its own process writes there, where we cannot hear it
        refusals.refuse_own_search(name, refuse)
        refusals.refuse_launchers(name, refuse)
        refusals.refuse_other_devices(name, surroundings.devices, refuse)
        hooks.after_trainer.append(lambda trainer: refusals.refuse_search_of(type(trainer), name, refuse))

    def _meet_arguments(self, args: "TrainingArguments") -> None:
        self._files.scope.add_output_dir(str(args.output_dir or "trainer_output"))

    def execute(self) -> Result:
        """Raise what the script raised, unless that was a normal exit."""
        raise NotImplementedError

    def _run_script(self) -> None:
        try:
            self._routes.run(self._task.arguments, self._task.given)
        except SystemExit as stop:
            if stop.code:
                raise

    def after_exit_handlers(self, result: Result) -> None:
        """Complete the result with what is known only at the very end."""
        result.files = FileUse(self._files.inputs(), self._files.rewritten())

    def _surround_train(self, trainer: "Trainer", train: Train) -> Any:
        if os.getpid() != self._pid:
            self._ending.refuse(refusals.launcher_refusal(self._task.script.name, "processes of its own"))
        try:
            self._routes.refuse_lost_names()
        except SetupError as error:
            self._ending.refuse(error)
        self._files.scope.add_output_dir(str(trainer.args.output_dir))
        return self._train(trainer, train)

    def _train(self, trainer: "Trainer", train: Train) -> Any:
        raise NotImplementedError

    def _earlier_checkpoint(self, trainer: "Trainer", train: Train) -> str | None:
        """Return the checkpoint from which this call goes on, unless this run has written it."""
        from transformers.trainer_utils import get_last_checkpoint

        asked = resume_argument(train)
        if asked is True and os.path.isdir(trainer.args.output_dir):
            asked = get_last_checkpoint(trainer.args.output_dir)
        if not isinstance(asked, str | Path) or not os.path.isdir(asked):
            return None
        return None if self._files.is_own(os.path.join(asked, "trainer_state.json")) else str(asked)

    def advice(self, error: BaseException) -> str:
        """Return what to say if the script has refused a flag among its fixed arguments."""
        known = [f"--{name}" for name in self._routes.own[routes.FLAG]]
        for flag in (word.partition("=")[0] for word in self._routes.left_over if word.startswith("--")):
            if flag not in known and re.search(rf"{re.escape(flag)}(?![\w-])", str(error)):
                is_ours = flag.replace("_", "-") in _OWN_FLAGS
                hint = " The flags of hf-ddp go before the file." if is_ours else nearest(flag, known)
                return f"{self._task.script.name} has no flag {flag}.{hint}"
        return ""


def resume_argument(train: Train) -> object:
    return train.args[1] if len(train.args) > 1 else train.keywords.get("resume_from_checkpoint")


def _refuse_flags(original: object, parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(f"The script refused its flags: {message}")


class Probe(Run):
    """Runs the script as far as its first `train()`. It trains nothing, and logs and pushes nowhere."""

    def __init__(self, task: Task, probe: ProbeRun, surroundings: Surroundings, ending: Ending) -> None:
        super().__init__(task, surroundings, ending)
        self._probe = probe
        self._findings = Findings()
        self._routes.on_parse = self._try_values
        self._routes.wandb.is_muted = True
        self._loaded_with = surroundings.loaded_with
        self._variables = dict(os.environ) | self._loaded_with
        self._loaded = {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names) - {"__main__"}
        self._own_files = {str(path) for path in self._routes.source.trees}
        self._watching_imports = Patcher()
        self._watching_imports.apply(builtins, "__import__", self._import)

    def _meet_arguments(self, args: "TrainingArguments") -> None:
        from hf_ddp_ext.trainer.training import merging

        super()._meet_arguments(args)
        self._watching_imports.close()  # the arguments set variables themselves
        if self._task.stands_in_for > 1:  # a trial does this by itself
            merging.raise_accumulation(args, self._task.stands_in_for)

    def _import(
        self, original: Callable[..., object], name: str, module: Any = None, *args: object, **kw: object
    ) -> object:
        """Ask for a restart if the script has set a variable that a library, which is loaded already, may have read."""
        package = name.partition(".")[0]
        if package in self._loaded and isinstance(module, dict) and module.get("__file__") in self._own_files:
            self._loaded.remove(package)
            changed = {key: value for key, value in os.environ.items() if self._variables.get(key) != value}
            early = {key: value for key, value in changed.items() if not key.startswith(_READ_LATE)}
            if early.keys() - self._loaded_with.keys():
                self._ending.finish(Result("restart", early_variables=early))
        return original(name, module, *args, **kw)

    def _try_values(
        self, parser: argparse.ArgumentParser, parse: Callable[[Mapping[str, flags.Value]], object]
    ) -> None:
        self._findings.has_output_flag |= bool(flags.find(parser, routes.OUTPUT))
        self._findings.switches += [flag[2:] for flag, action in flags_of(parser).items() if action.nargs == 0]
        if not any(flags.find(parser, name) for name in self._task.values):
            return
        for values in self._probe.samples:
            try:
                parse(values)
            except ValueError as error:
                if "argument -" in str(error):  # another required flag may be missing, which is no fault of the value
                    self._ending.refuse(SetupError(str(error)))

    def _train(self, trainer: "Trainer", train: Train) -> NoReturn:
        from hf_ddp_ext.trainer.training import merging
        from hf_ddp_ext.trials.scoring import inspection

        self._files.before_scoring()
        findings = self._findings
        findings.routes = self._routes.taken
        findings.places = self._routes.places
        for route, values in self._routes.own.items():
            plain = {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
            findings.own[route] = {name: value for name, value in plain.items() if not masking.is_secret(name, value)}  # type: ignore[misc]
        findings.output_dir = os.path.abspath(trainer.args.output_dir)
        findings.resumes_from = self._earlier_checkpoint(trainer, train)
        merging.lower_accumulation(trainer.args)
        findings.trainer = inspection.describe(trainer, self._task.stands_in_for)
        self._ending.finish(Result("complete", findings=findings))

    def execute(self) -> Result:
        seeds.seed_run(None, self._patcher)
        self._run_script()
        raise SetupError(f"{self._task.script.name} ended without calling train() on a Trainer, so it has no score.")


class ScoredRun(Run):
    """A run whose trainers a `Scorer` follows. `active` is None for the final run."""

    def __init__(
        self, task: Task, request: ScoreRequest, active: ActiveTrial | None, surroundings: Surroundings, ending: Ending
    ) -> None:
        super().__init__(task, surroundings, ending)
        self._request = request
        self._active = active
        self._scorer: Scorer | None = None
        self._has_trained = False
        self._logged: dict[str, float] = {}
        self._routes.wandb.on_log = self._note_logged
        hooks.after_trainer.append(self._equip)

    def _note_logged(self, numbers: dict[str, float]) -> None:
        if not numbers.keys().isdisjoint(self._request.metric.spellings):
            self._files.before_scoring()
        self._logged |= numbers

    def _equip(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.trials.scoring.scorer import Scorer

        self._scorer = self._scorer or Scorer(self._request, self._active, self._patcher, self._on_news)
        self._scorer.equip(trainer)

    def _on_news(self) -> None:
        self._files.before_scoring()

    def _score(self) -> Score:
        """On rank 0, when the score is complete."""
        assert self._scorer is not None
        metric = self._request.metric
        if metric.file_and_key:
            self._files.before_scoring()
            self._logged[metric.name] = self._read_score(*metric.file_and_key)
        return self._scorer.conclude(self._logged)

    def _read_score(self, file: str, key: str) -> float:
        compat.flush_files()
        path = next((each for each in self._places_of(file) if self._files.is_own(each) and os.path.isfile(each)), None)
        if path is None:
            raise SearchRefused(f"{self._task.script.name} has not written {file}, from which the score is to be read.")
        try:
            numbers = dict(_numbers_in(json.loads(Path(path).read_bytes())))
        except ValueError as error:
            raise SearchRefused(
                f"{file} is not JSON ({error}). Let the script write its score with json.dump."
            ) from None
        if key not in numbers:
            raise SearchRefused(f"{file} has no number at {key!r}.{nearest(key, numbers)} It has {list(numbers)[:20]}.")
        return numbers[key]

    def _places_of(self, file: str) -> list[str]:
        """A file that the user names in the script's output folder lies in the trial's own, if it was given that."""
        parts = Path(file).parts
        inside = [os.path.join(self._task.output_dir or "", *parts[start:]) for start in range(1, len(parts))]
        return [*(inside if self._task.output_dir else []), file]


def _numbers_in(value: object, key: str = "") -> list[tuple[str, float]]:
    """Return each number in a JSON value, with its keys joined by dots."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [found for name, part in items for found in _numbers_in(part, f"{key}.{name}" if key else str(name))]
    return [(key, float(value))] if isinstance(value, Real) and not isinstance(value, bool) else []


class Trial(ScoredRun):
    """Its trainers are part of a trial, just as in an objective of `optimize`. It ends when its score is complete."""

    def __init__(self, task: Task, trial: TrialRun, surroundings: Surroundings, caller: Caller, ending: Ending) -> None:
        shared = SharedTrial(trial.order.number, caller, int(os.environ.get("RANK", 0)) == 0)
        self._trial = active = ActiveTrial(shared, trial.order, task.stands_in_for, StaleStates(None))
        active.claimed[task.study_dir] = os.path.basename(task.folder)
        active.may_widen = trial.may_widen
        super().__init__(task, trial.request, active, surroundings, ending)
        self._is_side_by_side = trial.is_side_by_side
        self._writer = surroundings.writer
        self._saving: TrialSaving | None = None
        logging.getLogger("hf_ddp_ext.trial").addHandler(logging.StreamHandler(sys.stdout))

    @property
    def progress(self) -> tuple[int, int] | None:
        return self._trial.progress

    def _equip(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.runner.child.saving import TrialSaving

        super()._equip(trainer)
        self._saving = self._saving or TrialSaving(self._trial, self._writer, self._files, self._is_side_by_side)
        self._saving.equip(trainer)

    def _train(self, trainer: "Trainer", train: Train) -> Any:
        assert self._scorer is not None and self._saving is not None
        if checkpoint := self._earlier_checkpoint(trainer, train):
            self._ending.refuse(refusals.resume_refusal(self._task.script.name, checkpoint))
        self._has_trained = True
        with self._saving.around(trainer, resumes=bool(resume_argument(train))), self._files.in_training():
            return self._scorer.train(trainer, train)

    def _on_news(self) -> None:
        assert self._scorer is not None
        super()._on_news()
        if self._scorer.must_repeat or self._scorer.is_complete:
            try:
                result = self._result()
                self._trial.cleanup.close()
            except SearchRefused as error:
                self._ending.refuse(error)
            self._ending.finish(result)

    def execute(self) -> Result:
        active = self._trial
        with active.activated():
            seeds.seed_run(self._request, self._patcher)
            try:
                self._run_script()
            except (Exception, SystemExit):
                if not (active.has_paused or active.was_pruned):
                    raise
            return self._result()

    def _result(self) -> Result:
        active = self._trial
        result = Result("complete", progress=active.progress, metrics=dict(active.metrics or {}))  # type: ignore[arg-type]
        if active.has_paused or active.was_pruned:
            result.end = "paused" if active.has_paused else "pruned"
        elif self._scorer is None or not self._has_trained:
            raise RuntimeError(f"{self._task.script.name} ended without calling train() on a Trainer.")
        elif self._scorer.must_repeat:
            result.score = Score(None, {}, self._scorer.shape, must_repeat=True)
        elif active.is_leader:
            result.score = self._score()
        return result


class Final(ScoredRun):
    """Does what `hf-ddp run` does, and only watches: whether it trains, what it scores, and what it writes."""

    def __init__(self, task: Task, final: FinalRun, surroundings: Surroundings, ending: Ending) -> None:
        super().__init__(task, final.request, None, surroundings, ending)

    def _equip(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.trials import hub_push

        super()._equip(trainer)
        hub_push.leave_out_own_files()

    def _train(self, trainer: "Trainer", train: Train) -> Any:
        from hf_ddp_ext.trainer.checkpoint import checkpoints

        assert self._scorer is not None
        earlier = self._earlier_checkpoint(trainer, train)
        first_step = (earlier and checkpoints.step_of(earlier)) or 0
        with self._files.in_training():
            output = self._scorer.train(trainer, train)
        self._has_trained |= trainer.state.global_step > first_step
        return output

    def execute(self) -> Result:
        self._run_script()
        if not self._has_trained:
            raise RuntimeError(f"{self._task.script.name} has ended without training for a single step.")
        return Result("complete", self._score() if int(os.environ.get("RANK", 0)) == 0 else None)

    def after_exit_handlers(self, result: Result) -> None:
        super().after_exit_handlers(result)
        result.written = self._files.results()


def for_task(task: Task, surroundings: Surroundings, caller: Caller, ending: Ending) -> Run:
    if isinstance(task.kind, ProbeRun):
        return Probe(task, task.kind, surroundings, ending)
    if isinstance(task.kind, TrialRun):
        return Trial(task, task.kind, surroundings, caller, ending)
    return Final(task, task.kind, surroundings, ending)
