"""Where the trainers of a script's trial save their checkpoints, and where they find those of an earlier try."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import PrinterCallback, Trainer, TrainingArguments

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.runner.child.files import RunFiles
from hf_ddp_ext.runner.undo.recorder import Writer
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trainer.checkpoint import checkpoints
from hf_ddp_ext.trials.trial_callback import TrialCallback

_SEVERAL = "trains-several-times"
"""An empty file in the trial's folder. Its checkpoints may then be those of any of its trainings."""


class TrialSaving:
    """The `TrainerFolder` of all of a script's trainers.

    A trial that runs alone keeps the script's own paths. One that runs beside others saves in `run-N/trainer-K` while
    it trains, and then brings those files to where the script looks for them.
    """

    def __init__(self, active: ActiveTrial, writer: Writer, files: RunFiles, is_side_by_side: bool) -> None:
        self._active = active
        self._writer = writer
        self._files = files
        self._is_side_by_side = is_side_by_side
        self._folder = Path(writer.keep_in or "")
        self._trainings = 0
        self._earlier_tries: list[str] = []

    def equip(self, trainer: Trainer) -> None:
        TrialCallback(trainer, self._active, self)
        if not any(isinstance(each, PrinterCallback) for each in trainer.callback_handler.callbacks):
            trainer.add_callback(PrinterCallback)  # the progress bar, which would print the logs, is taken away

    @contextmanager
    def around(self, trainer: Trainer, resumes: bool) -> Iterator[None]:
        """Collective: surround one training."""
        scripts = trainer.args.output_dir
        own = str(self._folder / f"trainer-{self._trainings}")
        self._trainings += 1
        if self._trainings > 1:
            (self._folder / _SEVERAL).touch()
        is_in_own = self._files.scope.is_in_own_folder(os.path.realpath(scripts))
        is_redirected = self._is_side_by_side and not (is_in_own or resumes)
        may_be_this_ones = not (self._folder / _SEVERAL).exists()
        with Patcher() as patcher:
            if is_in_own:
                self._earlier_tries = [scripts] if may_be_this_ones else []
            elif is_redirected:
                os.makedirs(own, exist_ok=True)
                patcher.set(trainer.args, "output_dir", own)
                self._earlier_tries = [own]
            else:
                self._active.folders_for[scripts] = own
                goes_on = self._active.order.folders and may_be_this_ones
                self._earlier_tries = [own, *([self._give_files_back(scripts)] if goes_on else [])]
            yield
        if is_redirected:
            self._bring_out(Path(own), Path(scripts), trainer)

    def _give_files_back(self, output_dir: str) -> str:
        """Collective: put what the trial wrote before a pause or an interruption where it was."""
        group = self._active.job.group
        self._active.order.foreign_checkpoints += map(checkpoints.stamp, Path(output_dir).glob("checkpoint-*"))
        group.barrier("the files of an earlier try")
        if int(os.environ.get("LOCAL_RANK", 0)) == 0:
            for kept, path in self._writer.kept_files().items():
                if not self._files.is_own(str(path)):
                    _move(kept, path)
        return output_dir

    def _bring_out(self, own: Path, scripts: Path, trainer: Trainer) -> None:
        """Collective: move what the training has saved to where the script looks for it."""
        if self._active.is_leader:
            for file in [path for path in own.rglob("*") if path.is_file() and "tfevents" not in path.name]:
                _move(file, scripts / file.relative_to(own))
        if best := trainer.state.best_model_checkpoint:
            trainer.state.best_model_checkpoint = str(scripts / Path(best).name)
        self._active.job.group.barrier("the end of the training")

    # What `TrialCallback` asks.

    def root(self, args: TrainingArguments) -> str:
        return str(self._folder)

    def claim(self, args: TrainingArguments) -> None:
        """Do nothing, since the agent has claimed the trial's folder."""

    def point_at(self, args: TrainingArguments) -> None:
        """Do nothing, since the script's own folder stays in place."""

    def for_training(self, args: TrainingArguments, resumes: bool) -> list[str]:
        return self._earlier_tries

    def for_logs(self, args: TrainingArguments, wanted: str | None) -> tuple[str, Path]:
        name = f"trainer-{max(0, self._trainings - 1)}"
        return name, self._folder / name / "runs"


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # another host with the same disk was first
        shutil.move(source, target)
