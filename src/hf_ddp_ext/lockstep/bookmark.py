"""What a checkpoint needs beyond Trainer's own files to go on exactly where it was. Stock Trainer ignores it."""

import base64
import json
import random
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

FORMAT_VERSION = 1


def _text(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _state(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


@dataclass
class RandomState:
    python: list[Any]
    numpy: list[Any]
    torch: list[str]
    """The default generator's state, then those of the other generators."""

    @classmethod
    def capture(cls, generators: list[Any]) -> "RandomState":
        numpy = [part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()]
        states = [_text(generator.get_state()) for generator in (torch.default_generator, *generators)]
        return cls(list(random.getstate()), numpy, states)

    def restore(self, generators: list[Any]) -> None:
        version, words, gauss = self.python
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(tuple(self.numpy))
        for generator, text in zip((torch.default_generator, *generators), self.torch, strict=False):
            generator.set_state(_state(text))


@dataclass
class Bookmark:
    epoch: int = 0
    steps_done: int = 0
    """In that epoch."""
    length: int | None = None
    random: RandomState | None = None
    """As it was when the epoch's order was drawn."""
    owed: list[str] = field(default_factory=list)
    """Flags of TrainerControl that preemption kept from being acted on."""

    def save(self, folder: Path, rank: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        _path(folder, rank).write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}))

    @classmethod
    def load(cls, folder: Path, rank: int) -> "Bookmark | None":
        path = _path(folder, rank)
        if not path.is_file():
            return None
        try:
            values = json.loads(path.read_text())
            version, state = values.pop("version"), values.pop("random", None)
            if version == FORMAT_VERSION:
                return cls(**values, random=state and RandomState(**state))
            problem = f"has format {version}, and this release reads {FORMAT_VERSION}; upgrade hf_ddp_ext, or"
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            problem = f"is damaged ({error});"
        raise ValueError(f"{path} {problem} delete the file to resume by step number alone, as stock Trainer does.")


def _path(folder: Path, rank: int) -> Path:
    return folder / f"hf_ddp_ext_bookmark_{rank}.json"
