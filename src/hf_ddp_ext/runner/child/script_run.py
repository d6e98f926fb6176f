"""What the probe, a trial and the final run share. None of them imports transformers before the script does."""

import argparse
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.patching import Patcher, apply_for_good
from hf_ddp_ext.runner.child import hub, refusals
from hf_ddp_ext.runner.child.files import RunFiles
from hf_ddp_ext.runner.child.scope import Scope
from hf_ddp_ext.runner.script import hooks
from hf_ddp_ext.runner.script.hooks import Train
from hf_ddp_ext.runner.script.routes import Routes
from hf_ddp_ext.runner.task import ChildResult, ChildTask, FileUse, FinalRun, ProbeRun, Surroundings
from hf_ddp_ext.search.worker import hub_lookups

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments


class Ending(Protocol):
    """The two ways to end a run where the script stands."""

    def finish(self, result: ChildResult) -> NoReturn: ...
    def refuse(self, error: Exception) -> NoReturn: ...


class Run(hooks.Listener):
    """Runs the script with its values, and hears of its files and its trainings."""

    def __init__(self, task: ChildTask, surroundings: Surroundings, ending: Ending) -> None:
        self._task = task
        self._ending = ending
        self._pid = os.getpid()
        self._began = time.time()
        withheld = task.kind.withheld if isinstance(task.kind, ProbeRun) else ()
        self._routes = Routes(task.script, task.values, withheld, task.output_dir, isinstance(task.kind, ProbeRun))
        self._files = RunFiles(task.script, surroundings.writer, Scope(task), ending.refuse)
        self._patcher = Patcher()
        """It never closes, since the process ends with the run."""
        self._is_final = isinstance(task.kind, FinalRun)
        hooks.listeners.append(self)
        apply_for_good(argparse.ArgumentParser, "error", _refuse_flags)
        if not self._is_final:
            self._keep_from_the_world(surroundings)

    @property
    def progress(self) -> tuple[int, int] | None:
        return None

    def _keep_from_the_world(self, surroundings: Surroundings) -> None:
        name = self._task.script.name
        refuse = self._ending.refuse
        hub.block_pushes()
        self._patcher.enter_context(hub_lookups.asking_once(self._task.hub_answers))
        os.environ.setdefault("WANDB_DIR", self._task.folder)  # its own process writes there, where we cannot hear it
        refusals.refuse_own_search(name, refuse)
        refusals.refuse_launchers(name, refuse)
        refusals.refuse_other_devices(name, surroundings.devices, refuse)

    def meet_arguments(self, args: "TrainingArguments") -> None:
        self._files.scope.add_output_dir(str(args.output_dir or "trainer_output"))
        if not self._is_final:
            args.push_to_hub = False

    def meet_trainer(self, trainer: "Trainer") -> None:
        if not self._is_final:
            hub.keep_from_pushing(trainer)
            refusals.refuse_search_of(type(trainer), self._task.script.name, self._ending.refuse)

    def execute(self) -> ChildResult:
        """Raise what the script raised, unless that was a normal exit."""
        raise NotImplementedError

    def _run_script(self) -> None:
        try:
            self._routes.run(self._task.arguments, self._task.given)
        except SystemExit as stop:
            if stop.code:
                raise

    def after_exit_handlers(self, result: ChildResult) -> None:
        """Complete the result with what is known only at the very end."""
        result.files = FileUse(self._files.inputs(), self._files.rewritten())

    def surround_train(self, trainer: "Trainer", train: Train) -> Any:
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


def resume_argument(train: Train) -> object:
    return train.args[1] if len(train.args) > 1 else train.keywords.get("resume_from_checkpoint")


def _refuse_flags(original: object, parser: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(f"The script refused its flags: {message}")
