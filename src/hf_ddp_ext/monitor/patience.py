"""How long a rank gets, after SIGTERM, to come to a checkpoint."""

import time

from hf_ddp_ext.monitor import stacks
from hf_ddp_ext.monitor.position import Position

SAVING = "saving a checkpoint"
IDLE_LIMIT_S = 20.0  # torchrun sends SIGKILL after 30 s, and the report should be out by then
WORKING_LIMIT_S = 600.0
_SAVING_PHASES = (SAVING, "callbacks (on_save)")  # a callback may upload the checkpoint
_SLOWEST_FACTOR = 3
_WORKING_SHARE_OF_A_CORE = 0.1


class Patience:
    """Tells a slow rank from a stuck one, by how slow it has been before and by whether it computes or saves."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self._moves = position.moves
        self._ticked_at = time.monotonic()
        self._stretch = 0.0
        """The seconds since the last progress that were spent in a Trainer."""
        self._slowest_stretch = 0.0
        self.stalled = 0.0
        """The seconds without progress since SIGTERM."""
        self._idle = 0.0
        """Those of them since the rank was last seen to work."""
        self._cpu_before_idle = time.process_time()

    def tick(self, is_preempted: bool, in_trainer: bool) -> None:
        """Call it several times a second. Time in which the process was suspended does not count."""
        now = time.monotonic()
        seconds = min(now - self._ticked_at, 1.0)
        self._ticked_at = now

        moves = self._position.moves
        has_moved = moves != self._moves
        self._moves = moves
        if has_moved:
            self._slowest_stretch = max(self._slowest_stretch, self._stretch)
            self._stretch = 0.0
        wait = self._position.wait
        if in_trainer and not (wait and wait.patient):
            self._stretch += seconds

        is_stalled = is_preempted and not has_moved
        self.stalled = self.stalled + seconds if is_stalled else 0.0
        self._idle += seconds
        if not is_stalled or (in_trainer and self._is_working()):
            self._idle = 0.0
            self._cpu_before_idle = time.process_time()

    def _is_working(self) -> bool:
        position = self._position
        if position.wait or stacks.collective_in(position.frames()):
            return False
        if position.phase in _SAVING_PHASES:
            return True
        cpu_seconds = time.process_time() - self._cpu_before_idle
        return self._idle >= 1 and cpu_seconds > _WORKING_SHARE_OF_A_CORE * self._idle

    @property
    def has_run_out(self) -> bool:
        is_unusual = self.stalled > _SLOWEST_FACTOR * self._slowest_stretch
        return is_unusual and (self._idle > IDLE_LIMIT_S or self.stalled > WORKING_LIMIT_S)
