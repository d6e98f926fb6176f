"""The one report that a failed job ends in, and the files it is written to."""

import errno
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hf_ddp_ext import masking
from hf_ddp_ext.distributed.store import within
from hf_ddp_ext.environments import sagemaker
from hf_ddp_ext.errors import RankFailure, SetupError
from hf_ddp_ext.monitor import remote_exception, stacks
from hf_ddp_ext.monitor.rank_status import Status

FILE_NAME = "hf_ddp_ext_report.json"
FORMAT_VERSION = 1
_INTERNAL_FIELDS = ("message", "likeness", "verdict", "frozen")
_FULL_DISK_WORDS = (
    *("No space left on device", "Disk quota exceeded", "File too large", "disk is full"),
    *("PytorchStreamWriter failed writing file", "] . unexpected pos "),
)
MEMORY_ADVICE = (
    "Lower per_device_train_batch_size and raise gradient_accumulation_steps to match, or set "
    "auto_find_batch_size=True or gradient checkpointing."
)


@dataclass
class Report:
    """Why a call or a job failed: the first cause, where it happened, and what to try."""

    kind: str
    """One of exception, hang, deadlock, exit, vanished, mismatch, network, start-up."""
    cause: str
    remedy: str
    rank: int | None = None
    host: str | None = None
    trial: int | None = None
    step: int | None = None
    phase: str | None = None
    details: list[str] = field(default_factory=list)
    traceback: str = ""
    error_type: str = ""
    likeness: dict[str, Any] = field(default_factory=dict, compare=False)
    verdict: str = "raise"
    """What a search does about it: "raise", or go on after "pruned", "caught" or "timeout". "restart" is Trainer's."""
    frozen: list[int] = field(default_factory=list)
    """Ranks that cannot end themselves."""
    reporter: int = 0
    message: str = ""
    """The exception's own text, without the rank and the place."""

    def __post_init__(self) -> None:
        self.cause = masking.mask(self.cause)
        self.details = [masking.mask(line) for line in self.details]

    @classmethod
    def about(cls, status: Status, kind: str, cause: str, remedy: str, details: list[str] | None = None) -> "Report":
        place = (status.rank, status.host, status.trial, status.step, status.phase)
        return cls(kind, cause, remedy, *place, details=details or [])

    @classmethod
    def of_exception(cls, status: Status, error: BaseException) -> "Report":
        text = masking.mask(str(error)).strip()[:20_000]
        cause = f"{sentence(status.who)} failed in {status.where}: {type(error).__name__}" + (text and f": {text}")
        if isinstance(error, KeyboardInterrupt):
            remedy = (
                "Go on from the last checkpoint with resume_from_checkpoint=True, or load_if_exists=True for a search."
            )
        elif is_disk_full(error):
            remedy = "Make room on that disk, or keep fewer checkpoints (save_total_limit). Then resume."
        elif "out of memory" in text.lower() or isinstance(error, MemoryError):
            remedy = MEMORY_ADVICE
        else:
            remedy = f"Fix this error. The other ranks only stopped because of rank {status.rank}."
        frames = [(each.filename, each.lineno or 0, each.name) for each in traceback.extract_tb(error.__traceback__)]
        report = cls.about(status, "exception", cause, remedy, [f"  {line}" for line in stacks.describe(frames[::-1])])
        if isinstance(error, KeyboardInterrupt):
            report.details = report.details[:2]
        report.traceback = masking.mask("".join(traceback.format_exception(error)))[-20_000:]
        report.error_type = remote_exception.name_of(type(error))
        report.likeness = remote_exception.describe(error)
        report.reporter = status.rank
        report.message = text
        return report

    @property
    def is_interrupt(self) -> bool:
        return self.error_type == "builtins:KeyboardInterrupt"

    @property
    def is_pruning(self) -> bool:
        return "optuna.exceptions:TrialPruned" in self.likeness.get("classes", ())

    def body(self) -> str:
        return "\n".join([self.cause, *self.details, f"What to try: {self.remedy}"])

    def show(self) -> None:
        """Print to the process's own stderr. torch replaces `sys.stderr` by a buffer while it formats a traceback."""

        def write() -> None:
            if stream := sys.__stderr__:
                stream.write(f"\n{' hf_ddp_ext: why the job ended ':=^80}\n{self.body()}\n{'=' * 80}\n")
                stream.flush()

        without_blocking(write)

    def as_exception(self) -> RankFailure:
        """Return what the ranks raise that did not fail themselves."""
        error = remote_exception.build(RankFailure, self.likeness)
        error.args = (self.cause,)
        error.report = self
        return error

    def pointer(self) -> str:
        culprit = "the network" if self.rank is None else f"rank {self.rank}"
        return f"Stopped because of {culprit} ({self.kind}); see the report from rank {self.reporter}."

    def write(self, output_dir: str | None, first: bool) -> None:
        """Leave the report wherever launchers and people look. Ranks other than the `first` only point to it."""
        if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            # torchrun shows the oldest failure as the root cause, and dates a killed rank by when it noticed.
            text, when = (self.body(), time.time() - 10) if first else (self.pointer(), time.time() + 1)
            extra = {"py_callstack": text, "timestamp": str(int(when)), "is_cause": first}
            _put(Path(error_file), json.dumps({"message": {"message": text, "extraInfo": extra}}))
        with suppress(SetupError):
            if container := sagemaker.container(os.environ):
                # Each host has its own file, and SageMaker may show any of them.
                remedy = f"\nWhat to try: {self.remedy}"[:400]
                short = self.cause[: sagemaker.FAILURE_REASON_CHARS - len(remedy)] + remedy
                _put(container.failure_file, f"{short}\n" + "\n".join([*self.details, self.traceback]))
        if first:
            self.save(output_dir)

    def save(self, output_dir: str | None) -> None:
        if output_dir:
            public = {name: value for name, value in asdict(self).items() if name not in _INTERNAL_FIELDS}
            _put(Path(output_dir, FILE_NAME), json.dumps({"version": FORMAT_VERSION, **public}, indent=2))


def is_disk_full(error: BaseException) -> bool:
    """A quota or a limit on a file's size counts too. safetensors, SQLite and torch.save give only a text."""
    by_number = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return by_number or any(words in str(error) for words in _FULL_DISK_WORDS)


def without_blocking(write: Callable[[], None]) -> None:
    """Write to stderr, which may be closed, or a pipe that nobody reads."""
    with suppress(OSError, ValueError, TimeoutError):
        within(2, write)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _put(path: Path, text: str) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
