"""Where this rank's training thread is. That thread writes it; the watcher's threads read it."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.monitor import stacks
from hf_ddp_ext.monitor.local_peers import POSITION, StatusFile
from hf_ddp_ext.monitor.rank_status import Status


@dataclass(frozen=True)
class Wait:
    """One of our own waits. A `patient` one is for work that may take any time, such as another group's trial."""

    op: str
    ranks: Sequence[int]
    patient: bool
    group: str
    ops: int
    collectives: tuple[int, int]
    collective: str | None


class Position:
    """The call, trial, step and phase that this rank is in, and when it last made progress."""

    def __init__(self, rank: int, group: Group, box: StatusFile | None) -> None:
        self._rank = rank
        self._group = group
        self._box = box
        self.follow_this_thread()
        self.call: str | None = None
        self.trial: int | None = None
        self.step: int | None = None
        self.phase = "start-up"
        self.wait: Wait | None = None
        self.left = False
        self.clock = 0.0
        """Seconds, advanced by the watcher. It stands still while the whole job is suspended."""
        self.progressed = 0.0
        self.moves = 0
        """It goes up with all progress, also in a single process, where the clock stands still."""
        self._collectives = 0
        self.mark(self.phase)

    def follow_this_thread(self) -> None:
        self.thread = threading.get_ident()
        # Ray Train runs the script in a thread of this name, and the process lives on when it has returned.
        self._thread_is_the_script = threading.current_thread().name.startswith("TrainingThread")

    def progress(self) -> None:
        self.progressed = self.clock
        self.moves += 1

    def mark(self, phase: str, step: int | None = None) -> None:
        self.phase = phase
        self.progress()
        if step is not None:
            self.step = step
        if self._box:
            place = {"call": self.call, "trial": self.trial, "step": self.step, "phase": phase, "left": self.left}
            self._box.write(
                POSITION, place | {"group": self._group.name, "ops": self._group.ops, "thread": self.thread}
            )

    def count_collectives_as_progress(self) -> None:
        """Let a rank that keeps starting collectives count as making progress, whatever code it is in."""
        started = self._group.collectives_started()
        if started != self._collectives:
            self._collectives = started
            self.progress()

    def frames(self) -> list[stacks.Frame]:
        return stacks.of_frame(compat.frame_of(self.thread))

    def status(self, with_stack: bool = True) -> Status:
        wait = self.wait
        group = self._group
        status = Status(self._rank, pid=os.getpid(), call=self.call, trial=self.trial, step=self.step, phase=self.phase)
        status.quiet = self.clock - self.progressed
        status.left = self.left
        if wait:
            status.op = wait.op
            status.group = wait.group
            status.ops = wait.ops
            status.collective = wait.collective
        else:
            status.group = group.name
            status.ops = group.ops
        status.last_op, status.collectives = wait.collectives if wait else group.collectives_since_op()
        if with_stack and status.quiet > 0.5:
            frames = self.frames()
            status.stack = stacks.describe(frames)
            status.left |= not frames and self._thread_is_the_script
            status.foreign = None if wait else stacks.collective_in(frames)
        return status
