"""What a checkpoint needs beyond Trainer's own files to go on exactly where it was. Stock Trainer ignores it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hf_ddp_ext.trainer.data.random_state import RandomState

FORMAT_VERSION = 3
FILE_PREFIX = "hf_ddp_ext_bookmark"


class Layout(NamedTuple):
    """How a run cuts its data into steps."""

    ranks: int
    batch_size: int
    accumulation: int

    @property
    def global_batch(self) -> int:
        return self.ranks * self.batch_size * self.accumulation

    def __str__(self) -> str:
        return f"{self.ranks} rank(s), batches of {self.batch_size} and {self.accumulation} accumulation step(s)"


class LoaderState(NamedTuple):
    """The random states of a loader with persistent workers, between two passes."""

    order: RandomState
    workers: dict[int, RandomState]

    @classmethod
    def from_json(cls, order: dict[str, object], workers: dict[str, dict[str, object]]) -> "LoaderState":
        return cls(RandomState.from_json(order), {int(n): RandomState.from_json(each) for n, each in workers.items()})


@dataclass
class ResumeState:
    """One rank's place in its data, and what was still to be done. Format 1 has only the first five fields."""

    epoch: int = 0
    steps_done: int = 0
    """The steps taken in that epoch."""
    length: int | None = None
    random: RandomState | None = None
    """The random state when the epoch's order was drawn."""
    pending: list[str] = field(default_factory=list)
    """Flags of TrainerControl that were set and not yet acted on. The file calls them "owed"."""

    layout: Layout | None = None
    rows_done: int = 0
    """How many examples of the epoch's order all ranks together have used."""
    length_group: int | None = None
    """The batch size by which a length-grouped sampler drew that order."""
    epoch_is_over: bool = False
    """No rank has a batch left. `random` is then the state at the checkpoint."""
    epoch_has_ended: bool = True
    """Trainer has called on_epoch_end, if the epoch is over."""
    before_last_read: RandomState | None = None
    """The random state before the latest batch was read. It is set only if loading draws random numbers."""
    earlier_epochs: list[RandomState] = field(default_factory=list)
    """`random` for each earlier epoch, if persistent workers carry their random state from one to the next."""
    eval_loaders: dict[str, LoaderState] = field(default_factory=dict)
    """The state of each evaluation set's loader, if its workers persist."""
    callbacks: list[tuple[str, dict[str, object]]] = field(default_factory=list)
    """The name and the counters of each callback that exports its state."""
    limits: str | None = None
    """A digest of the limits and the callbacks' arguments. A pending stop holds only while they are the same."""
    losses: tuple[float, int, float] | None = None
    """In a trial: the sum of the logged losses, the step of the last log, and the sum of the losses since."""
    device_random: tuple[str, str] | None = None
    """The kind of this rank's accelerator, and its generator's state. Trainer's own file goes by device number."""

    def save(self, folder: Path, rank: int) -> None:
        values = {"version": FORMAT_VERSION, **vars(self)}
        values["owed"] = values.pop("pending")
        folder.mkdir(parents=True, exist_ok=True)
        _path(folder, rank).write_text(json.dumps(values, default=RandomState.to_json))

    @classmethod
    def load(cls, folder: Path, rank: int) -> "ResumeState | None":
        path = _path(folder, rank)
        if not path.is_file():
            return None
        try:
            values = json.loads(path.read_text())
            if (version := values.pop("version")) in range(1, FORMAT_VERSION + 1):
                for name in ("random", "before_last_read"):
                    values[name] = values.get(name) and RandomState.from_json(values[name])
                values["earlier_epochs"] = [RandomState.from_json(each) for each in values.get("earlier_epochs", ())]
                kept = values.get("eval_loaders", {})
                values["eval_loaders"] = {name: LoaderState.from_json(*each) for name, each in kept.items()}
                values["layout"] = values.get("layout") and Layout(*values["layout"])
                return cls(pending=values.pop("owed"), **values)
            problem = f"has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade hf_ddp_ext, or"
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            problem = f"is damaged ({error});"
        raise ValueError(
            f"{path} {problem} delete the file and give the checkpoint's path as resume_from_checkpoint, to resume by "
            "step number alone, as stock Trainer does."
        )


def _path(folder: Path, rank: int) -> Path:
    return folder / f"{FILE_PREFIX}_{rank}.json"
