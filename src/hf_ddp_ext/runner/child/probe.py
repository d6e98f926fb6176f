"""The run that finds out what a script takes, before any trial."""

import argparse
import builtins
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from hf_ddp_ext import masking
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.runner.child.script_run import Ending, Run
from hf_ddp_ext.runner.script import flags, routes
from hf_ddp_ext.runner.script.compat import flags_of
from hf_ddp_ext.runner.script.hooks import Train
from hf_ddp_ext.runner.task import ChildResult, ChildTask, Findings, ProbeRun, Surroundings
from hf_ddp_ext.trials.scoring import seeds

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments


_OWN_FLAGS = ("--nproc-per-node", "--count", "--ranks-per-trial", "--scheduler", "--storage", "--study-name", "--set")
# Libraries read these when they are used, and not when they are imported.
_READ_LATE = ("WANDB_", "TOKENIZERS_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HF_TOKEN")


class Probe(Run):
    """Runs the script as far as its first `train()`. It trains nothing, and logs and pushes nowhere."""

    def __init__(self, task: ChildTask, probe: ProbeRun, surroundings: Surroundings, ending: Ending) -> None:
        super().__init__(task, surroundings, ending)
        self._probe = probe
        self._findings = Findings()
        self._routes.wandb.is_muted = True
        self._loaded_with = surroundings.loaded_with
        self._variables = dict(os.environ) | self._loaded_with
        self._loaded = {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names) - {"__main__"}
        self._own_files = {str(path) for path in self._routes.source.trees}
        self._watching_imports = Patcher()
        self._watching_imports.apply(builtins, "__import__", self._import)

    def meet_arguments(self, args: "TrainingArguments") -> None:
        from hf_ddp_ext.trainer.training import merging

        super().meet_arguments(args)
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
                self._ending.finish(ChildResult("restart", early_variables=early))
        return original(name, module, *args, **kw)

    def meet_parser(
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
                # Another required flag may be missing, which is no fault of the value.
                if isinstance(error.__context__, argparse.ArgumentError) and error.__context__.argument_name:
                    self._ending.refuse(SetupError(str(error)))

    def _train(self, trainer: "Trainer", train: Train) -> NoReturn:
        from hf_ddp_ext.trainer.training import merging
        from hf_ddp_ext.trials.scoring import inspection

        self._files.before_scoring()
        findings = self._findings
        findings.routes = self._routes.taken
        findings.hub_answers = self._task.hub_answers
        findings.places = self._routes.places
        for route, values in self._routes.own.items():
            plain = {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
            findings.own[route] = {name: value for name, value in plain.items() if not masking.is_secret(name, value)}  # type: ignore[misc]
        findings.output_dir = os.path.abspath(trainer.args.output_dir)
        findings.resumes_from = self._earlier_checkpoint(trainer, train)
        merging.lower_accumulation(trainer.args)
        findings.trainer = inspection.describe(trainer, self._task.stands_in_for)
        self._ending.finish(ChildResult("complete", findings=findings))

    def execute(self) -> ChildResult:
        seeds.seed_run(None, self._patcher)
        self._run_script()
        raise SetupError(f"{self._task.script.name} ended without calling train() on a Trainer, so it has no score.")

    def unknown_flag(self, error: BaseException) -> SetupError | None:
        """Return a better error if this one is about a flag among the fixed arguments that the script lacks."""
        known = [f"--{name}" for name in self._routes.own[routes.FLAG]]
        for flag in (word.partition("=")[0] for word in self._routes.left_over if word.startswith("--")):
            if flag not in known and re.search(rf"{re.escape(flag)}(?![\w-])", str(error)):
                is_ours = flag.replace("_", "-") in _OWN_FLAGS
                hint = " The flags of hf-ddp go before the file." if is_ours else nearest(flag, known)
                return SetupError(f"{self._task.script.name} has no flag {flag}.{hint}")
        return None
