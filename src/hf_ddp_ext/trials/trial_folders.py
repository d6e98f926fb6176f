"""Where the trainers of a trial save."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import optuna
from transformers import TrainingArguments

from hf_ddp_ext.search.worker.active_trial import ActiveTrial


@dataclass
class TrainerFolders:
    """Gives out `run-N/trainer-K`, numbered in the order in which the objective first uses its trainers."""

    active: ActiveTrial
    roots: dict[str, str] = field(default_factory=dict)
    """For each folder given out, the `output_dir` that the user had set."""
    trained: set[str] = field(default_factory=set)
    """The folders in which a trainer has trained."""
    only_root: str | None = None
    """The folder under which all trainers save, whatever `output_dir` they have."""

    def next(self, root: str) -> str:
        """Collective: return a new folder for a trainer whose `output_dir` is `root`."""
        root = self.only_root or root
        run = self.active.folder(root, f"run-{self.active.trial.number}", records_root=True)
        folder = os.path.join(root, run, f"trainer-{len(self.roots)}")
        self.roots[folder] = root
        return folder


class TrainerFolder(Protocol):
    """Where one trainer of a trial saves."""

    def root(self, args: TrainingArguments) -> str:
        """Return the folder that holds all trials' folders."""

    def claim(self, args: TrainingArguments) -> None:
        """Collective, at each call of the trainer."""

    def point_at(self, args: TrainingArguments) -> None:
        """Give the arguments this folder before the trainer saves. It may be called on one rank alone."""

    def for_training(self, args: TrainingArguments, resumes: bool) -> list[str]:
        """Collective: return where an earlier try of this training has saved."""

    def for_logs(self, args: TrainingArguments, wanted: str | None) -> tuple[str, Path]:
        """Return a name for this trainer within its trial, and a folder for TensorBoard that no other trial has."""


def _below(own: str, args: TrainingArguments, wanted: str | None) -> tuple[str, Path]:
    path = Path(wanted or os.path.join(args.output_dir, "runs"))
    return own, path if Path(own).parts[0] in path.parts else path / own


class NumberedFolder:
    """A trainer's folder under `optimize`. It stands in `args.output_dir` until the trial ends."""

    def __init__(self, folders: TrainerFolders) -> None:
        self._folders = folders
        self._path: str | None = None

    def root(self, args: TrainingArguments) -> str:
        """Return the `output_dir` that the user set."""
        return str(self._folders.roots.get(args.output_dir, args.output_dir))

    def claim(self, args: TrainingArguments) -> None:
        """Collective, at each call of the trainer."""
        if self._path is None:
            self._move_to(self._folders.next(self.root(args)), args)
        self.point_at(args)

    def for_logs(self, args: TrainingArguments, wanted: str | None) -> tuple[str, Path]:
        return _below(os.path.relpath(args.output_dir, self.root(args)), args, wanted)

    def _move_to(self, path: str, args: TrainingArguments) -> None:
        self._path = path
        os.makedirs(path, exist_ok=True)  # as Trainer has done for the user's own folder
        # The arguments may outlive the trial.
        self._folders.active.cleanup.callback(setattr, args, "output_dir", self._folders.roots[path])
        self.point_at(args)

    def point_at(self, args: TrainingArguments) -> None:
        """Give the arguments this folder again, since several trainers may share them."""
        args.output_dir = self._path or args.output_dir

    def for_training(self, args: TrainingArguments, resumes: bool) -> list[str]:
        """Collective: return where an earlier try has saved. A second train() gets a new folder, unless it resumes."""
        if self._path in self._folders.trained and not resumes:
            self._move_to(self._folders.next(self.root(args)), args)
        self._folders.trained.add(args.output_dir)
        return [args.output_dir]


class NamedFolder:
    """The folder of `hyperparameter_search`'s trainer. As in stock, Trainer adds its name to `args.output_dir`."""

    def __init__(self, active: ActiveTrial, root: str, hp_name: Callable[[optuna.trial.BaseTrial], str] | None) -> None:
        self._active = active
        self._root = root
        self._hp_name = hp_name
        self._name: str | None = None

    def name(self, unused_trial: object = None) -> str:
        """Return the folder's name. The first call is collective, and must follow `model_init`'s draws."""
        if self._name is None:
            trial = self._active.trial
            read = set(trial.names_read)
            wanted = self._hp_name(trial) if self._hp_name else f"run-{trial.number}"
            trial.names_read.intersection_update(read)  # a value has no effect by being in a name
            self._name = self._active.folder(self._root, wanted)
        return self._name

    def root(self, args: TrainingArguments) -> str:
        return self._root

    def claim(self, args: TrainingArguments) -> None:
        pass

    def point_at(self, args: TrainingArguments) -> None:
        pass

    def for_training(self, args: TrainingArguments, resumes: bool) -> list[str]:
        return self._active.earlier_folders(self._root)

    def for_logs(self, args: TrainingArguments, wanted: str | None) -> tuple[str, Path]:
        return _below(self.name(), args, wanted)
