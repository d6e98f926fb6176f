"""The three kinds of run in a child: the probe, a trial, and the final run that leaves the winner's files.

Nothing here imports transformers before the script does.
"""

import argparse
import builtins
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import Patcher, apply_for_good
from hf_ddp_ext.runner.child import hub, listings, seeding
from hf_ddp_ext.runner.child.files import ProjectFiles
from hf_ddp_ext.runner.script import flags, hooks, routes
from hf_ddp_ext.runner.script.compat import flags_of
from hf_ddp_ext.runner.script.routes import Routes
from hf_ddp_ext.runner.task import Final, Findings, Probe, Result, Task, Trial
from hf_ddp_ext.search.rpc import Caller
from hf_ddp_ext.search.study.folders import StaleStates
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.search.worker.shared_trial import SharedTrial

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

    from hf_ddp_ext.runner.child.scoring import Scorer

_OWN_FLAGS = ("--nproc-per-node", "--count", "--ranks-per-trial", "--scheduler", "--storage", "--study-name", "--set")
# Libraries read these when they are used, and not when they are imported.
_READ_LATE = ("WANDB_", "TOKENIZERS_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HF_TOKEN")


class _Finished(BaseException):
    """Ends a run early. No `except Exception` of the script's catches it."""


class Run:
    """What all kinds of run have in common."""

    def __init__(self, task: Task, root: str | None, withheld: list[str] | None = None) -> None:
        self._task = task
        self._routes = Routes(task.script, task.values, withheld or (), task.output_dir)
        self._files = ProjectFiles(task.script, root)
        self._until_training = Patcher()
        self._result = Result("complete")
        self.progress: tuple[int, int] | None = None
        hooks.before_training.append(self._surround_train)
        apply_for_good(argparse.ArgumentParser, "error", _refuse_flags)

    def _keep_global_batch(self, args: "TrainingArguments") -> None:
        """A trial does this by itself. It runs after the values have been set."""
        from hf_ddp_ext.trainer.training import merging

        if self._task.stands_in_for > 1 and not isinstance(self._task.kind, Trial):
            merging.raise_accumulation(args, self._task.stands_in_for)

    def execute(self) -> Result:
        """Raise what the script raised, unless that was a normal exit."""
        hooks.before_arguments.append(self._keep_global_batch)
        given = self._task.output_dir
        listings.hide_our_files(
            None if given and os.path.abspath(given) == os.getcwd() else given, self._until_training
        )
        draws = seeding.seed_as_in_all_trials()
        try:
            self._routes.run(self._task.arguments, self._task.given)
        except _Finished:
            pass
        except SystemExit as stop:
            if stop.code:
                raise
        self._result.drew_unseeded = draws.were_unseeded
        self._result.read, self._result.made = self._files.inputs()
        return self._result

    def _surround_train(self, trainer: "Trainer", train: Callable[[], Any]) -> Any:
        self._until_training.close()
        self._routes.refuse_lost_names()
        with self._files.in_training():
            output = self._train(trainer, train)
        self._after_training(trainer)
        return output

    def _after_training(self, trainer: "Trainer") -> None:
        """What is written from here on is a result, and no longer part of the training."""

    def _train(self, trainer: "Trainer", train: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def advice(self, error: BaseException) -> str:
        """Return what to say if the script has refused a flag among its fixed arguments."""
        known = [f"--{name}" for name in self._routes.own[routes.FLAG]]
        for flag in (word.partition("=")[0] for word in self._routes.left_over if word.startswith("--")):
            if flag not in known and re.search(rf"{re.escape(flag)}(?![\w-])", str(error)):
                is_ours = flag.replace("_", "-") in _OWN_FLAGS
                hint = " The flags of hf-ddp go before the file." if is_ours else nearest(flag, known)
                return f"{self._task.script.name} has no flag {flag}.{hint}"
        return ""


def _refuse_flags(original: object, parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(f"The script refused its flags: {message}")


class ProbeRun(Run):
    """It trains nothing, and logs and pushes nowhere."""

    def __init__(self, task: Task, probe: Probe, loaded_with: Mapping[str, str]) -> None:
        super().__init__(task, None, probe.withheld)
        self._probe = probe
        self._findings = Findings()
        self._routes.on_parse = self._try_values
        self._routes.wandb.is_muted = True
        hub.block_pushes()
        self._variables = dict(os.environ) | dict(loaded_with)
        self._loaded_with = loaded_with
        self._loaded = {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names) - {"__main__"}
        self._own_files = {str(path) for path in self._routes.source.trees}
        watching = self._until_training.enter_context(Patcher())
        watching.apply(builtins, "__import__", self._import)
        hooks.before_arguments.append(lambda args: watching.close())  # they set variables themselves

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
                self._result = Result("restart", early_variables=early)
                raise _Finished
        return original(name, module, *args, **kw)

    def _try_values(
        self, parser: argparse.ArgumentParser, parse: Callable[[Mapping[str, flags.Value]], object]
    ) -> None:
        if found := flags.find(parser, routes.OUTPUT):
            self._findings.output_flag = self._findings.output_flag or str(found[1].default or "")
        self._findings.switches += [flag[2:] for flag, action in flags_of(parser).items() if action.nargs == 0]
        for values in self._probe.samples if any(flags.find(parser, name) for name in self._task.values) else ():
            try:
                parse(values)
            except ValueError as error:
                if "argument -" in str(error):
                    raise SetupError(str(error)) from None

    def _train(self, trainer: "Trainer", train: Callable[[], Any]) -> NoReturn:
        from hf_ddp_ext.runner.child import inspection

        self._findings.routes = self._routes.taken
        self._result.findings = inspection.describe(trainer, self._routes, self._findings)
        raise _Finished

    def execute(self) -> Result:
        result = super().execute()
        if result.end == "complete" and result.findings is None:
            raise SetupError(
                f"{self._task.script.name} ended without calling train() on a Trainer, so it has no score."
            )
        return result


class TrialRun(Run):
    """Its trainers are part of a trial, just as in an objective of `optimize`."""

    def __init__(self, task: Task, trial: Trial, caller: Caller) -> None:
        super().__init__(task, trial.root)
        self._trial = trial
        shared = SharedTrial(trial.order.number, caller, int(os.environ.get("RANK", 0)) == 0)
        self._active = ActiveTrial(shared, trial.order, task.stands_in_for, StaleStates(None))
        self._active.claimed[trial.root] = trial.folder
        self._files.share_with_other_trials(trial, caller)
        self._scorer: Scorer | None = None
        self._logged: dict[str, float] = {}
        self._routes.wandb.on_log = self._note_logged
        hub.block_pushes()
        hooks.after_trainer.append(self._equip)

    def _note_logged(self, numbers: dict[str, float]) -> None:
        if not numbers.keys().isdisjoint(self._trial.metric.spellings):
            self._files.before_scoring()
        self._logged |= numbers

    def _equip(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.runner.child.scoring import Scorer

        if self._scorer is None:
            self._scorer = Scorer(self._active, self._trial, self._task.output_dir, self._routes.source, self._files)
        self._scorer.equip(trainer)

    def _train(self, trainer: "Trainer", train: Callable[[], Any]) -> Any:
        assert self._scorer is not None
        return self._scorer.train(trainer, train)

    def _after_training(self, trainer: "Trainer") -> None:
        assert self._scorer is not None
        self._scorer.after_training(trainer)

    def execute(self) -> Result:
        active = self._active
        with active.activated(), ExitStack() as stack:
            stack.callback(lambda: setattr(self, "progress", active.progress))
            try:
                super().execute()
            except (Exception, SystemExit):
                if not (active.has_paused or active.was_pruned):
                    raise
        result = self._result
        result.progress = active.progress
        result.metrics = dict(active.metrics or {})  # type: ignore[arg-type]
        if active.has_paused or active.was_pruned:
            result.end = "paused" if active.has_paused else "pruned"
        elif self._scorer is None or not self._scorer.has_trained:
            raise RuntimeError(f"{self._task.script.name} ended without calling train() on a Trainer.")
        elif active.is_leader:
            self._files.raise_if_refused()
            self._scorer.conclude(self._logged, result)
        return result


class FinalRun(Run):
    """It is no trial, so it logs nowhere. Only it pushes."""

    def __init__(self, task: Task, final: Final) -> None:
        super().__init__(task, final.root)
        self._final = final
        self._models = list(final.models)
        self._routes.wandb.is_muted = True
        hooks.after_trainer.append(self._equip)

    def _equip(self, trainer: "Trainer") -> None:
        from hf_ddp_ext.runner.child import replay

        replay.remove_loggers(trainer)

    def _train(self, trainer: "Trainer", train: Callable[[], Any]) -> Any:
        from hf_ddp_ext.runner.child import reloading, replay

        kept = self._models.pop(0) if self._models else None
        if kept and (output := replay.in_place_of_training(trainer, kept)):
            reloading.after_final_training(trainer, self._routes.source, Path(kept).parent)
        else:
            output = train()
        if not self._routes.source.calls("save_model", "save_pretrained", "save", "save_pretrained_merged"):
            trainer.save_model()
        return output

    def execute(self) -> Result:
        hub.leave_out_trials(self._final.root)
        result = super().execute()
        result.model_folder = self._files.model_folder
        return result


def for_task(task: Task, caller: Caller, loaded_with: Mapping[str, str]) -> Run:
    if isinstance(task.kind, Probe):
        return ProbeRun(task, task.kind, loaded_with)
    return TrialRun(task, task.kind, caller) if isinstance(task.kind, Trial) else FinalRun(task, task.kind)
